"""One program on many processes and machines, through MPI. Without `mpiexec` it is a world of one."""

from pullback.distributed.collectives import all_gather, all_reduce, average_gradients, barrier, broadcast
from pullback.distributed.world import rank, size

__all__ = ["all_gather", "all_reduce", "average_gradients", "barrier", "broadcast", "rank", "size"]
