"""Runs Python under the `mpiexec` that the mpich package installs, on this machine only."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def run_job(ranks, *arguments, **variables):
    """mpiexec ends a job that hangs, which then fails with the message "timed out"."""
    launcher = [Path(sysconfig.get_path("scripts"), "mpiexec"), "-hosts", "localhost", "-n", str(ranks)]
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment = inherited | {"MPIEXEC_TIMEOUT": "300", "UCX_TLS": "self,sm"} | variables
    command = [*(launcher if ranks else []), sys.executable, *arguments]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "timed out" not in result.stdout + result.stderr
    return result
