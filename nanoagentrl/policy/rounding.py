"""Lets changes that are far smaller than bfloat16's spacing reach a model that computes in bfloat16.

Near 0.02, bfloat16's numbers are 1e-4 apart, and a step of RL moves a weight by about 1e-6. So trained weights are kept
in float32, and rounded for the products of a pass, for the engine and for saving. But a published weight starts exactly
on such a number, and is rounded back to it for dozens of steps. If each starts at a random place among the numbers that
round to it, a change of a hundredth of the spacing moves one weight in a hundred by a whole spacing. On average, none
of the change is lost.

What reads a weight unrounded, such as an embedding or a run that is resumed in float32, sees the offset as noise. That
is no larger than one rounding to bfloat16.
"""

import torch
from torch import Tensor

_HALF_SPACING = 2**15  # float32 is bfloat16 with 16 more bits at its end


def spread_out(weight: Tensor) -> Tensor:
    """The weight in float32. It rounds to the same bfloat16 numbers as before, and is the same in every call."""
    if weight.dim() < 2:  # a norm's weights, whose noise would not average out in a sum
        return weight.float()
    # A number for each row and column gives each weight its own, far sooner than a draw for each weight.
    generator = torch.Generator().manual_seed(0)
    rows, columns = (
        torch.randint(2 * _HALF_SPACING, shape, generator=generator, dtype=torch.int32).to(weight.device)
        for shape in [(*weight.shape[:-1], 1), weight.shape[-1:]]
    )
    offsets = (rows ^ columns).sub_(_HALF_SPACING).clamp_(min=1 - _HALF_SPACING)  # a tie could round to a neighbour
    offsets.masked_fill_(weight != weight.bfloat16(), 0)  # these lie between two numbers already
    offsets.masked_fill_((weight == 0) | weight.isinf(), 0)  # the bits beside theirs are no number
    return offsets.add_(weight.float().view(torch.int32)).view(torch.float32)
