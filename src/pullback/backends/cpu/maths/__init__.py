"""Elementary functions as inlined vector code, in target-independent IR.

Each kernel is within 4 ULP of the true value for every input, denormals and special values included, and a lane's
result depends on nothing but that lane's operands. Kernels reduce the argument and evaluate a polynomial: there are no
tables, few divisions, and no operation that AVX2 or NEON lacks.

Read `floats` first, then `exponential`, `logarithm`, `power`, `roots` and `trigonometric`. The rest goes to `libm`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pullback.backends.cpu.builder import Value
from pullback.backends.cpu.maths import exponential, libm, logarithm, power, roots, trigonometric
from pullback.backends.cpu.maths.floats import FORMATS, call_helper

_KERNELS: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "erfc": exponential.erfc,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "pow": power.power,
    "hypot": roots.hypot,
    "cbrt": roots.cbrt,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
}
_PAIRED = ("sin", "cos")
_FROM_LIBM = frozenset({"fmod", "lgamma"})

FUNCTIONS: frozenset[str] = _FROM_LIBM.union(_KERNELS, _PAIRED)


def apply(name: str, *operands: Value, inline: bool = True) -> Value:
    """Emits a call of the function that C calls `name`, defining it in the module on first use."""
    if name not in FUNCTIONS or operands[0].kind not in FORMATS:
        raise ValueError(f"the CPU back end has no {name} of {operands[0].kind}")
    suffix, attributes = ("", "alwaysinline") if inline else (".outlined", "noinline")
    values = operands[0].function.unify(*operands)
    if name in _PAIRED:
        x = values[0]
        pair = call_helper("sincos" + suffix, trigonometric.sin_and_cos, values, attributes, trigonometric.pair_type(x))
        return x.function.pure(x.kind, x.lanes, f"extractvalue {pair}, {_PAIRED.index(name)}")
    return call_helper(name + suffix, _KERNELS.get(name, partial(libm.each_lane, name)), values, attributes)
