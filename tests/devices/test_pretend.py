"""Without a GPU, the main paths run on a pretend one, in a process of its own."""

import subprocess
import sys
from pathlib import Path


def test_the_main_paths():
    pytest = sys.executable, "-m", "pytest", "-q", "-p", "tests.devices.pretend"
    command = [*pytest, "tests/devices/test_main_paths.py"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
