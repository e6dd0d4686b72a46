"""Times calls in the sandbox, with every guard on, against a new interpreter for each: python bench/sandbox_speed.py"""

import asyncio
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from nanoagentrl.sandbox import Sandbox, SandboxConfig

_SYMPY = "import sympy\nx = sympy.Symbol('x')\n"
_PROGRAMS = {
    "print": "print(6 * 7)",
    "numpy determinant": "import numpy\nprint(round(numpy.linalg.det(numpy.eye(3) * 2)))",
    "sympy factorint": _SYMPY + "print(sympy.factorint(600851475143))",
    "sympy factor": _SYMPY + "print(sympy.factor(x**4 - 1))",
    "sympy solve": _SYMPY + "print(sympy.solve(x**2 - 5*x + 6, x))",
}
_ROUNDS, _CALLS_PER_ROUND, _CALLS_AT_ONCE = 7, 20, 200


async def _compare(sandbox: Sandbox, code: str) -> tuple[float, float]:
    """Median seconds for a new interpreter and for the sandbox. They take turns, so that both meet the same load."""
    fresh, warm = [], []
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # as in the sandbox
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        expected = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
        fresh.append(time.perf_counter() - start)
        for _ in range(_CALLS_PER_ROUND):
            start = time.perf_counter()
            result = await sandbox.run(code)
            warm.append(time.perf_counter() - start)
            assert result.text == expected, result
    return statistics.median(fresh), statistics.median(warm)


async def _calls_per_second(sandbox: Sandbox, code: str) -> float:
    start = time.perf_counter()
    results = await asyncio.gather(*(sandbox.run(code) for _ in range(_CALLS_AT_ONCE)))
    assert all(result.ok for result in results)
    return _CALLS_AT_ONCE / (time.perf_counter() - start)


async def main() -> None:
    print(f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores")
    print(f"Load before the run: {os.getloadavg()[0]:.2f}\n")
    print("| Program | New interpreter | Sandbox | Ratio | Calls per second, all workers |\n|---|---|---|---|---|")
    with Sandbox(SandboxConfig(strict=True)) as sandbox:
        await _calls_per_second(sandbox, "")  # starts every worker
        for name, code in _PROGRAMS.items():
            fresh, warm = await _compare(sandbox, code)
            rate = await _calls_per_second(sandbox, code)
            print(f"| {name} | {fresh * 1e3:.0f} ms | {warm * 1e3:.1f} ms | {fresh / warm:.1f} | {rate:.0f} |")


if __name__ == "__main__":
    asyncio.run(main())
