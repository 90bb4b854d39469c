"""Products of a csr matrix and a dense one: by cuSPARSE, or by a kernel of our own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pullback.compiler.ir import Access, Call, Statement, walk


@dataclass(eq=False)
class SparseProduct(Call):
    """`otherwise` does the same without the library."""

    otherwise: list[Statement]

    @property
    def stores(self) -> Sequence[Access]:
        return self.pointers[-1:]


def keep_loops_whole(block: list[Statement], on_host: bool = True) -> None:
    """A loop or branch whose only calls are sparse products does without them, and so needs no host."""
    for statement in block:
        stays = any(isinstance(s, Call) and not isinstance(s, SparseProduct) for s in walk([statement]))
        for inner in statement.blocks:
            keep_loops_whole(inner, stays)
    if not on_host:
        block[:] = [t for s in block for t in (s.otherwise if isinstance(s, SparseProduct) else [s])]
