"""The examples from which every primitive's tests are generated.

Each file in `cases/` has a list, `CASES`, for one family. An elementwise primitive without parameters needs none.
"""

import importlib
import inspect
import itertools
import pkgutil
from pathlib import Path

import numpy as np
import scipy.special

import pullback as pb
from pullback.core.primitive import PRIMITIVES
from pullback.core.types import DTYPES, bfloat16, finfo, is_float
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.elementwise import Elementwise

ANY = "biuf"
REAL_DTYPES = sorted([*(d for d in DTYPES if d.kind != "c"), bfloat16()], key=str)
DOMAINS = [(-0.9, 0.9), (0.1, 0.9), (1.2, 3.0), (-3.0, -1.2)]


class Case:
    """One use of a primitive.

    An operand is a shape, which is filled at random from `domain`, or an array. Float arrays take each of the
    dtypes under test, which are `dtypes` or else those of the `kinds`; other arrays stay as they are.
    `reference(*operands)` gives the result by NumPy. `through(*arrays)` is a function of `pb` arrays that
    calls the primitive, for when it cannot be called bare. With `edges`, compiled and eager results must also
    agree on NaN, infinities and the extreme integers. `order` is how many derivatives exist.
    """

    def __init__(
        self, primitive, operands, reference, params=None, *, kinds="f", dtypes=None, domain=(-2.0, 2.0),
        through=None, edges=True, order=2,
    ):  # fmt: skip
        self.primitive, self.operands, self.reference, self.params = primitive, operands, reference, params or {}
        self.dtypes = (
            list(map(np.dtype, dtypes)) if dtypes else [d for d in REAL_DTYPES if d.kind.replace("V", "f") in kinds]
        )
        self.domain, self.through, self.edges, self.order = domain, through, edges, order

    def __call__(self, *arrays):
        """The results, as a list of `pb` arrays."""
        if self.through:
            return listed(self.through(*map(pb.asarray, arrays)))
        return list(map(pb.Array, listed(self.primitive(*(pb.asarray(x)._read() for x in arrays), **self.params))))

    def arguments(self, dtype, seed=0, edges=False):
        random, dtype = np.random.default_rng(seed), np.dtype(dtype)

        def operand(x):
            if not isinstance(x, tuple):
                return np.asarray(x, dtype if np.asarray(x).dtype.kind == "f" else None)
            if is_float(dtype):
                values, odd = random.uniform(*self.domain, x), [np.nan, np.inf, -np.inf, 0.0, -0.0]
            else:
                values, odd = random.integers(0, 2 if dtype.kind == "b" else 5, x), edge_values(dtype)
            chosen = random.random(x) < 0.15 * edges
            return np.where(chosen, random.choice(np.array(odd, dtype), x), np.asarray(values, dtype))

        return list(map(operand, self.operands))


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if is_float(dtype):
        info = finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 7.3, 100, 6e4, info.max, np.inf]
        return np.array([np.nan, *sizes, *(-np.array(sizes, float))], dtype)
    info = np.iinfo(dtype)
    values = {0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max // 2 + 1, info.max - 1, info.max}
    return np.array(sorted({n for m in values for n in (m, -m, -m - 1) if n >= info.min}), dtype)


def arity(primitive):
    return getattr(primitive.compute, "nin", None) or len(inspect.signature(primitive.compute).parameters)


def automatic(primitive):
    """A case for each domain on which the function of that name in NumPy or SciPy is finite."""
    function = getattr(np, primitive.name, None) or getattr(scipy.special, primitive.name, primitive.compute)
    reference = lambda *args: function(*args).astype(primitive.result or args[0].dtype)
    shapes = [(3, 1), (2, 3, 4), ()][: arity(primitive)] if arity(primitive) > 1 else [(3, 4)]
    cases = [Case(primitive, shapes, reference, kinds=primitive.kinds, domain=domain) for domain in DOMAINS]
    if "f" not in primitive.kinds:
        return cases[:1]
    with np.errstate(all="ignore"):
        return [case for case in cases if np.isfinite(reference(*case.arguments("float64"))).all()]


def borrowed():
    """These take only float64 and run only on the CPU. `tests/scipy/test_special_functions.py` checks them all."""
    return [p for p in PRIMITIVES.values() if isinstance(p, Borrowed)]


def load():
    """All the cases, and then the elementwise primitives whose cases are automatic."""
    for module in pkgutil.walk_packages(pb.__path__, "pullback."):
        importlib.import_module(module.name)
    files = sorted(Path(__file__).with_name("cases").glob("*.py"))
    written = [case for file in files for case in importlib.import_module(f"primitives.cases.{file.stem}").CASES]
    covered = {case.primitive for case in written} | set(borrowed())
    plain = [p for p in PRIMITIVES.values() if isinstance(p, Elementwise) and p not in covered]
    return [*written, *itertools.chain.from_iterable(map(automatic, plain))], plain
