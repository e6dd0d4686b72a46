"""Native Windows gets one sentence. It is simulated: the platform's name, and the modules that it lacks."""

import subprocess
import sys

import pytest
from helpers import ROOT

from nanoagentrl.support.scripts import COMMANDS

ON_WINDOWS = """
import asyncio, runpy, sys  # asyncio goes by the platform's name, and would look for Windows's own modules
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios"]))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.parametrize("script", [*COMMANDS.values(), "nanoagentrl/__main__.py"])
def test_every_script_says_that_windows_needs_wsl(script):
    result = subprocess.run([sys.executable, "-c", ON_WINDOWS, script], cwd=ROOT, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "needs WSL" in line
