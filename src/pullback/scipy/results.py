"""What solvers return."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any


@dataclasses.dataclass(eq=False, repr=False)
class Result(Mapping[str, Any]):
    """Its fields and properties are also its items, as in SciPy. As a dataclass it passes through every transform."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[str]:
        computed = [name for name in dir(type(self)) if isinstance(getattr(type(self), name), property)]
        return (name for name in (*computed, *self.__dataclass_fields__) if not name.startswith("_"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        return getattr(self, name)

    def __repr__(self) -> str:
        width = max(map(len, self))
        return "\n".join(f"{name:>{width}}: {item}".replace("\n", "\n  " + " " * width) for name, item in self.items())
