"""Decides what a call in a script does: convert the user's function, use a stand-in, or ask a library."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.errors import error, is_ours
from pullback.core.trace import thread
from pullback.jitted.objects import Wrapper
from pullback.numpy.applying import vectorize
from pullback.scripting import access, algorithms, iteration, library, lists, mapping, methods, text, views
from pullback.scripting.absent import present
from pullback.scripting.access import Native
from pullback.scripting.builtin import STAND_INS
from pullback.scripting.known import known
from pullback.scripting.operators import holds_traced
from pullback.scripting.recursion import run
from pullback.scripting.regions import Mark, current, mark, note_birth, refusal
from pullback.scripting.source import has_source, is_users, is_users_class, users_method

_NUMERICAL = frozenset(["numpy", "scipy", "pullback", "ml_dtypes"])
_PURE = frozenset(
    ["builtins", "cmath", "fractions", "functools", "itertools", "math", "operator", "_operator", "string", "typing"]
)
_IMPURE = frozenset([
    "breakpoint", "compile", "delattr", "dir", "eval", "exec", "globals", "hash", "id", "input", "locals", "open",
    "vars", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "nditer", "rvs", "save", "savetxt",
    "savez", "savez_compressed", "seterr",
])  # fmt: skip
_IMMUTABLE = (str, bytes, int, float, complex, tuple, range, slice, frozenset, type, ModuleType)
_LOGS = frozenset(["debug", "info", "warning", "error", "critical", "log"])
_SEEDED = frozenset(["default_rng", "RandomState"])
_INSTEAD = {
    "deque": "Use a list, with pop(0) for popleft().",
    "catch_warnings": "Put the `with` around the call of the script.",
    **dict.fromkeys(["mean", "median", "stdev", "variance"], "Use NumPy's function."),
}
_INTEGRATORS = ("scipy.integrate._ode", "scipy.integrate._ivp.rk", "scipy.integrate._ivp.radau",
                "scipy.integrate._ivp.bdf", "scipy.integrate._ivp.lsoda")  # fmt: skip
_SOLVE_IVP = "Use solve_ivp, with t_eval for the times that you need."
_CALLBACK = "Do that outside the script and pass the result in, or call it at run time through pb.pure_callback."


def _package(x: Any) -> str:
    if type(x) is FunctionType and is_ours(x.__code__.co_filename):
        return "pullback"  # a transform's result has the name of the user's function
    owner = getattr(x, "__self__", None)
    is_method = owner is not None and not isinstance(owner, ModuleType)
    is_wrapper = not isinstance(x, type) and type(x).__module__.startswith("pullback.")
    named = type(x) if is_wrapper else (owner if isinstance(owner, type) else type(owner)) if is_method else x
    return str(getattr(named, "__module__", None) or type(named).__module__)


def unwrapped(function: Any) -> Any:
    """The Python function inside a script or one of Numba's."""
    if isinstance(function, Wrapper):
        return unwrapped(function.__wrapped__)
    is_numbas = type(function).__module__.startswith("numba.")
    return unwrapped(function.py_func) if is_numbas and hasattr(function, "py_func") else function


def _fill_dataclass(instance: Any, /, *args: Any, **kwargs: Any) -> None:
    """What the `__init__` that `dataclass` writes does. It has no source."""
    fields, cls = dataclasses.fields(instance), type(instance)
    extras: list[Any] = []
    stand_in = SimpleNamespace(__post_init__=lambda *given: extras.extend(given))
    cls.__init__(stand_in, *args, **kwargs)
    given = {*kwargs, *cls.__init__.__code__.co_varnames[1 : len(args) + 1]}
    for field in fields:
        if field.name not in given and field.default_factory is not dataclasses.MISSING:
            access.store_attribute(instance, field.name, call(field.default_factory))
        elif hasattr(stand_in, field.name):
            access.store_attribute(instance, field.name, getattr(stand_in, field.name))
    if hasattr(cls, "__post_init__"):
        call(instance.__post_init__, *extras)


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(cls, tuple | BaseException) and not users_method(cls.__new__(cls, *args, **kwargs), "__init__"):
        return cls(*args, **kwargs)
    if issubclass(cls, enum.Enum) or type(cls).__call__ is not type.__call__ or cls.__new__ is not object.__new__:
        return cls(*args, **kwargs) if issubclass(cls, BaseException) else library.plain_call(cls, *args, **kwargs)
    instance = note_birth(object.__new__(cls))
    if hasattr(instance, "__dict__"):
        note_birth(vars(instance))
    call(instance.__init__, *args, **kwargs)
    return instance


def _call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    outside, thread.training = thread.training, module.training
    try:
        return call(module.forward, *args, **kwargs)
    finally:
        thread.training = outside


def _cached(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of `functools.cache`, whose result every later call would get again."""
    result = call(function.__wrapped__, *args, **kwargs)
    if views.is_buffer(result) or isinstance(result, list | dict):
        mark(current().session.unwritable, Mark(views.base(result), "a cached result is changed", "Change a .copy()."))
    return result


def _random(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Numbers are drawn once, while the script is traced. So they must be the same at every call."""
    owner = getattr(function, "__self__", None)
    if function.__name__ in _SEEDED and [*args, *kwargs.values()] not in ([], [None]):
        return note_birth(function(*known(args), **known(kwargs)))
    if id(owner) not in current().session.ages:
        cause = "NumPy's random numbers would be the same at every call of compiled code"
        raise refusal(cause, "Use pb.random, make a generator from a fixed seed inside, or pass the numbers in.")
    if current().is_older(owner):
        raise refusal("a compiled loop or branch draws from NumPy's generator", "Draw before it, or use pb.random.")
    return library.call(function, *args, **kwargs)


def _is_integrators(function: Any) -> bool:
    """Whether it is a method of one of SciPy's objects that keep the state of an integration."""
    return type(function) is MethodType and _package(function).startswith(_INTEGRATORS)


def _of_integrator(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """SciPy runs it while the script is traced, so all must be known, and a loop around it is unrolled."""
    solver = method.__self__
    name = type(solver).__name__
    if method.__name__ not in ("successful", "dense_output") and current().is_older(solver):
        cause = f"this {name} object is from outside the script, or from before a compiled loop or branch"
        raise refusal(cause, _SOLVE_IVP)
    met = [library.plain_call(solver.f, solver.t, solver.y, *solver.f_params)] if method.__name__ == "integrate" else []
    if any(views.is_traced(known(views.load(x))) for x in tree.flatten((met, args, kwargs))[0]):
        raise refusal(f"scipy.integrate.{name} is not supported on traced values", _SOLVE_IVP)
    return library.call(method, *known(args), **known(kwargs))


def _spelt_out(x: Any) -> Any:
    """For code that is not converted, which would take a packed list for one with a single item."""
    x = lists.unpacked(x)
    return type(x)(map(_spelt_out, x)) if type(x) in (list, tuple) else x


def _pure(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of Python's own library."""
    name, package = getattr(function, "__name__", type(function).__name__), _package(function)

    def handed(x: Any) -> Any:
        if package == "itertools" and library.is_users_callable(x):
            return functools.partial(call, x)
        if package == "itertools" and views.is_buffer(x := access.iterable(x)):
            return iteration.iterate(x)
        if isinstance(x, Iterator):
            iteration.consume(x)
        return iteration.iterate(x) if isinstance(x, iteration.Items | iteration.Generator) else known(_spelt_out(x))

    if function is itertools.repeat:
        return note_birth(function(*args[:1], *known(args[1:]), **known(kwargs)))
    given, named = list(map(handed, args)), {key: handed(x) for key, x in kwargs.items()}
    if package in ("builtins", "math", "cmath", "operator", "_operator") and holds_traced((given, named)):
        raise refusal(f"{name} is not supported on traced values", "Use a function of NumPy, or a table, in its place.")
    result = function(*given, **named)
    return note_birth(result) if isinstance(result, Iterator | list | dict) else result


def _foreign(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    module, name = _package(function), getattr(function, "__name__", type(function).__name__)
    owner, package = getattr(function, "__self__", None), module.partition(".")[0]
    if isinstance(function, type) and issubclass(function, BaseException):
        return function(*args, **kwargs)
    if isinstance(function, type) and issubclass(function, np.number | np.bool_):
        return library.as_scalar(function, *args)
    if library.is_numbas_dtype(function):
        return library.as_scalar(np.dtype(function.name).type, *args)
    if function is SimpleNamespace:
        note_birth(vars(made := function(*args, **kwargs)))
        return made
    if package == "numba" and name == "prange":
        return iteration.traced_range(*args)
    if function is np.vectorize or function is vectorize:
        return function(*args, **kwargs)
    if isinstance(function, np.vectorize) and not holds_traced((args, kwargs)):
        with contextlib.suppress(TypeError):  # as when its function reads a traced value from around it
            return library.call(function, *args, **kwargs)
    if _is_integrators(function):
        return _of_integrator(function, *args, **kwargs)
    if isinstance(function, type) and module.startswith(_INTEGRATORS):
        return note_birth(library.call(function, *args, **kwargs))
    if isinstance(function, np.vectorize | vectorize) or type(function).__name__ == "DUFunc":
        return mapping.vectorized(function, *args, **kwargs)
    if (package == "logging" and name in _LOGS) or (module.startswith("numpy.testing") and name.startswith("assert_")):
        return text.reported(function, *args, **kwargs)
    if package == "logging" and name == "getLogger":
        return function(*args, **kwargs)
    if package == "tqdm" and name in ("tqdm", "trange") and args:  # compiled code shows no progress
        return args[0] if name == "tqdm" else iteration.traced_range(*args)
    if (module, name) == ("numba.typed.typedlist", "List"):
        return call(list, *args)
    if module.startswith("numpy.random"):
        return _random(function, *args, **kwargs)
    if isinstance(owner, str):
        return text.computed(function, *(call(list, x) if name == "join" else x for x in args), **kwargs)
    if type(function) is MethodWrapperType and name in ("__init__", "__setattr__"):  # `object`'s, through `super()`
        return access.store_attribute(owner, *args) if name == "__setattr__" else function(*args, **kwargs)
    if inspect.ismethoddescriptor(function) and (method := methods.BY_CLASS.get(getattr(function, "__objclass__", 0))):
        return method(present(args[0]), name, *args[1:], **kwargs)  # as in `list.append(items, x)`
    if package in _NUMERICAL and (name not in _IMPURE or package == "pullback"):
        return library.call(function, *args, **kwargs)
    is_pure = package in _PURE and name not in _IMPURE and (owner is None or isinstance(owner, _IMMUTABLE))
    if is_pure or name in ("_replace", "_asdict", "_make"):
        return _pure(function, *args, **kwargs)
    if package == "numba" and "jitclass" in f"{module} {type(function).__module__}":
        raise refusal("Numba's jitclass is not supported", "Leave out that decorator: a plain class is converted.")
    if name in _INSTEAD:
        raise refusal(f"{name} is not supported", _INSTEAD[name])
    raise refusal(f"{package.lstrip('_')}.{name} would run only once, while the function is compiled", _CALLBACK)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = unwrapped(present(function))
    if type(function) is Native:
        return function(*args, **kwargs)
    if type(function) is FunctionType and (is_users(function.__globals__) or function.__globals__ is vars(algorithms)):
        is_generated = function.__name__ == "__init__" and not has_source(function)
        if is_generated and dataclasses.is_dataclass(args[0]):
            return _fill_dataclass(*args, **kwargs)
        return run(function, *args, **kwargs)
    if type(function) is MethodType and library.is_users_callable(unwrapped(function.__func__)):
        return call(function.__func__, function.__self__, *args, **kwargs)
    if type(function) is functools.partial:
        return call(function.func, *function.args, *args, **function.keywords | kwargs)
    if own := users_method(function, "__call__"):
        return run(own, function, *args, **kwargs)
    if isinstance(function, Hashable) and (stand_in := STAND_INS.get(function) or library.SPECIAL.get(function)):
        return stand_in(*args, **kwargs)
    if function is np.apply_along_axis and holds_traced(args):
        return mapping.along_axis(*args, **kwargs)
    if isinstance(function, type) and is_users_class(function):
        return _construct(function, *args, **kwargs)
    if isinstance(function, getattr(sys.modules.get("pullback.nn"), "Module", ())):
        return _call_module(function, *args, **kwargs)
    if hasattr(function, "cache_info"):
        return _cached(function, *args, **kwargs)
    if not callable(function):
        raise error(
            TypeError, f"{'an array' if isinstance(function, views.ARRAYS) else repr(function)} is not callable"
        )
    return _foreign(function, *args, **kwargs)


def decorator(function: Any) -> Callable[[Any], Any]:
    """Those of libraries, such as `njit` and `functools.wraps`, only wrap."""
    is_users_own = library.is_users_callable(function) and not isinstance(function, BuiltinFunctionType)
    return functools.partial(call, function) if is_users_own else function


def context(manager: Any) -> Any:
    if isinstance(manager, np.errstate) and "raise" not in (getattr(manager, x) for x in manager.__slots__):
        return manager
    origin = getattr(manager, "func", type(manager))  # for one that `contextlib` has made
    if origin.__module__.startswith("pullback."):
        return manager
    raise refusal(
        '`with` is supported only on pullback\'s contexts, and np.errstate without "raise"', "Move it outside."
    )
