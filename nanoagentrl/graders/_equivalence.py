"""The process that decides whether two math answers are equal: a JSON line in, `true` or `false` out.

It runs as a script and imports nothing of this package.
"""

import json
import logging
import signal
import sys

from math_verify import LatexExtractionConfig, parse, verify


def _parsed(answer: str) -> list:
    return parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig()], parsing_timeout=None)


def equivalent(truth: str, answer: str) -> bool:
    return verify(_parsed(truth), _parsed(answer), timeout_seconds=None)


def _serve(seconds: float) -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own timeout is off
    equivalent(r"\frac{x}{2}", r"0.5x")  # loads the parser before any deadline runs
    for line in sys.stdin:
        # Unhandled, this timer's signal kills the process even inside one long multiplication, where an alarm
        # handler never gets to run. It counts CPU time, so a busy machine does not change a grade.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = equivalent(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    if sys.platform == "linux":
        import ctypes
        import resource

        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: die with the parent
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    _serve(float(sys.argv[1]))
