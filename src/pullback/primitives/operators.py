"""Gives tracers the arithmetic operators, so that one rule runs on NumPy values and traced ones alike."""

from pullback.core.trace import Tracer
from pullback.primitives.elementwise import add, divide, multiply, negative, subtract

for _name, _primitive in {"add": add, "sub": subtract, "mul": multiply, "truediv": divide}.items():
    setattr(Tracer, f"__{_name}__", lambda x, y, primitive=_primitive: primitive(x, y))
    setattr(Tracer, f"__r{_name}__", lambda x, y, primitive=_primitive: primitive(y, x))
setattr(Tracer, "__neg__", lambda x: negative(x))  # noqa: B010
