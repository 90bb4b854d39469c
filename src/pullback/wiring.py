"""Hands the lower layers what `core` declares in `services`, `array_methods` and `errors`. Nothing else does."""

import sys
from collections.abc import Iterable
from types import ModuleType

from pullback import dispatch
from pullback.core import spellings
from pullback.core.array import Array
from pullback.core.errors import provide_remark
from pullback.core.services import Backend, Gpu, Services, provide
from pullback.core.tracebacks import present_uncaught
from pullback.numpy import methods
from pullback.primitives.sparse import store_like
from pullback.sparse_kernels import exchange, expansion, kernels
from pullback.transforms.control_flow.loop import map_stacks


def _cpu() -> Backend:
    from pullback.backends.cpu import executable

    return executable


def _gpu() -> Gpu:
    from pullback.backends.cuda import values

    return values


def _lengths() -> ModuleType:
    from pullback import lengths

    return lengths


def _eager() -> ModuleType:
    from pullback.backends.cpu import eager

    return eager


def _scipy_remedy(failure: BaseException | None = None) -> str:
    from pullback.scipy import advice

    return advice.remedy() if failure is None else advice.remedy_after(failure)


def _remark(variables: Iterable[object]) -> str:
    if "pullback.graph" not in sys.modules:  # so no array has a name
        return ""
    from pullback.graph.names import remark

    return remark(variables)


def connect() -> None:
    sparse = kernels.apply, expansion.predict, expansion.compile_sparse, store_like, exchange.from_scipy
    provide(Services(_cpu, _gpu, _lengths, _eager, map_stacks, *sparse, _scipy_remedy))
    provide_remark(_remark)
    for name, member in (methods.members() | dispatch.PROTOCOLS).items():
        setattr(Array, name, member)
    for name in spellings.METHODS:
        setattr(Array, name, spellings.Absent(name))
    present_uncaught()
