"""Ends an MPI job when one of its ranks raises, even before that rank has started MPI.

Otherwise the rank would just exit, and the others would wait for it for ever.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from types import TracebackType

JOINED = "_PULLBACK_JOINED"  # a rank sets this, since the processes that it starts inherit the launcher's variables
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", *["SLURM_STEP_NUM_TASKS"] * ("PMIX_RANK" in os.environ))

# How many ranks mpiexec or srun has started.
SIZE = 1 if JOINED in os.environ else next((int(os.environ[name]) for name in _SIZES if name in os.environ), 1)

_show = sys.excepthook


def end_job(kind: type[BaseException], exception: BaseException, traceback: TracebackType | None) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    running = mpi and mpi.Is_initialized() and not mpi.Is_finalized()
    try:
        _show(kind, exception, traceback)
        who = f"Rank {mpi.COMM_WORLD.rank}" if mpi and running else "A rank"
        print(f"{who} raised {kind.__name__}, so the job ends.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # the launcher drops the output that it has not yet passed on
    finally:
        if mpi and running:
            mpi.COMM_WORLD.Abort(1)
        os.kill(os.getpid(), signal.SIGKILL)


if SIZE > 1:
    sys.excepthook = end_job
