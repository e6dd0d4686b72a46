# GRPO-TCR at the size of a laptop.
model: runs/demo/sft/model
data: demo:train
out: runs/demo/rl
steps: 6
batch:
  problems: 4
  samples: 8
  updates: 2
rollout:
  max_prompt_tokens: 768
  max_response_tokens: 192
  max_turns: 3
optimizer:
  lr: 1.0e-5
