"""Whatever happens to a run, it gives the undisturbed pixels or fails, and the same command then mends it."""

import os
import subprocess
import sys

import pytest

from tests.pipeline.runs import ENVIRONMENT, ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_runs_that_are_disturbed_at_random():
    pytest.importorskip("tensorstore")
    command = [sys.executable, "-m", "tests.pipeline.disturb", "0", os.environ.get("GPUCLASSIFY_DISTURBANCES", "20")]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
