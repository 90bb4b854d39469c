"""What the array API standard has a library tell about its dtypes, shapes and devices."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from pullback.core import types
from pullback.core.array import Array
from pullback.core.services import services
from pullback.core.types import COMPLEX128, DTYPES, FLOAT64, INDEX, DType, Shape
from pullback.numpy import arguments
from pullback.numpy.arguments import Integers, check_device, to_dtype, to_shape

__array_api_version__ = "2025.12"


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "integral" or "real floating", is a given dtype, or one of a tuple."""
    if not any(_is_bfloat16(x) for x in (dtype, *(kind if isinstance(kind, tuple) else [kind]))):
        return np.isdtype(dtype, kind)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    return np.isdtype(np.float16, kind) if isinstance(kind, str) else np.dtype(dtype) == kind


def _is_bfloat16(x: Any) -> bool:
    return not isinstance(x, str) and np.dtype(x).name == "bfloat16"


def finfo(type: Any, /) -> Any:
    """The limits of a float dtype, or of that of an array, under NumPy's names but as Python numbers."""
    limits = types.finfo(to_dtype(type.dtype if isinstance(type, Array | np.ndarray) else type))
    floats = ("eps", "epsneg", "max", "min", "resolution", "smallest_normal", "smallest_subnormal", "tiny")
    counts = ("bits", "iexp", "machep", "maxexp", "minexp", "negep", "nexp", "nmant", "precision")
    numbers = {name: (float if name in floats else int)(getattr(limits, name)) for name in floats + counts}
    return SimpleNamespace(dtype=limits.dtype, **numbers)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer dtype, or of that of an array."""
    return np.iinfo(type.dtype if isinstance(type, Array | np.ndarray) else type)


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a dtype, or that of an array, converts to another by NumPy's rule of that name."""
    return np.can_cast(from_.dtype if isinstance(from_, Array) else from_, to_dtype(to), casting)


def broadcast_shapes(*args: Integers) -> Shape:
    """The shape that these broadcast to."""
    return arguments.broadcast_shapes("broadcast_shapes", *map(to_shape, args))


class __array_namespace_info__:
    """What this library supports."""

    def capabilities(self) -> dict[str, Any]:
        """Masks and shapes that depend on data work. Where values are traced, only some functions take the results."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        """Where arrays are made unless you say otherwise: the CPU."""
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        """Those on which an array can be made."""
        try:
            services().gpu().number()
        except (ImportError, RuntimeError):
            return ("cpu",)
        return ("cpu", "cuda")

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The dtype that each kind of number gets unless you give one."""
        check_device(device)
        return {"real floating": FLOAT64, "complex floating": COMPLEX128, "integral": INDEX, "indexing": INDEX}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """Those of the standard, by name."""
        check_device(device)
        numpys = np.__array_namespace_info__().dtypes(kind=kind)
        return {name: dtype for name, dtype in numpys.items() if dtype in DTYPES}
