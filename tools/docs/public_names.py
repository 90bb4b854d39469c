"""Tells mkdocstrings what is public, from the imported package instead of its source.

Many functions and methods are made at run time, and most are defined far from the module that exports them. So this
extension of Griffe, which reads code for mkdocstrings, replaces what it has read by what each `__all__` really holds.
"""

import inspect
import re
from functools import cached_property

import griffe

import pullback as pb

EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg, **_):
        pkg.members.clear()
        describe_module(pkg, pb, [*pb.__all__, "bfloat16", *pb._SUBMODULES])


def describe_module(described, module, names):
    things = {name: getattr(module, name) for name in names}
    classes = [x for x in things.values() if inspect.isclass(x)]
    for name, thing in things.items():
        if inspect.ismodule(thing):
            described.set_member(name, griffe.Module(name, docstring=docstring(thing.__doc__)))
            describe_module(described[name], thing, thing.__all__)
        elif inspect.isclass(thing) and is_ours(thing):
            described.set_member(name, describe_class(name, thing, classes))
        elif callable(thing) and is_ours(thing):
            described.set_member(name, describe_function(name, thing))
        else:
            described.set_member(name, griffe.Attribute(name))
    return described


def describe_class(name, cls, public_classes):
    """Leaves out the members that it has from a public base, which is named, unless it documents them afresh."""
    bases = [base for base in cls.__mro__[1:] if base in public_classes]
    described = griffe.Class(name, bases=[base.__name__ for base in bases[:1]], docstring=docstring(cls.__doc__))
    if cls is not pb.Array and not issubclass(cls, BaseException):  # which users do not construct
        self = griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)
        described.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(self, *parameters(cls)))
        )
    for member, static in inspect.getmembers_static(cls):
        documented_here = member in vars(cls) and static.__doc__
        if member.startswith("_") or (
            any(hasattr(base, member) for base in [*bases, Exception]) and not documented_here
        ):
            continue
        if isinstance(static, property | cached_property) or inspect.isgetsetdescriptor(static):
            described.set_member(member, griffe.Attribute(member, docstring=docstring(static.__doc__)))
        elif callable(method := getattr(cls, member, None)) and is_ours(method):
            takes_self = not isinstance(static, staticmethod | classmethod)
            described.set_member(member, describe_function(member, method, takes_self))
    return described


def describe_function(name, function, takes_self=False):
    listed = griffe.Parameters(*parameters(function)[takes_self:])
    text = inspect.getdoc(function) or ""
    if methods := [f"`{m}`" for m, _ in inspect.getmembers(function, inspect.ismethod) if not m.startswith("_")]:
        text += f"\n\nMethods: {', '.join(methods)}."  # of a callable object, such as a distribution
    return griffe.Function(name, parameters=listed, docstring=docstring(text))


def parameters(function):
    return [
        griffe.Parameter(p.name, kind=griffe.ParameterKind(p.kind.description), default=default(p))
        for p in inspect.signature(function).parameters.values()
    ]


def default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return None
    return getattr(value, "__name__", "...") if repr(value).startswith("<") else repr(value)


def docstring(text):
    return griffe.Docstring(EXAMPLE.sub(r"```pycon\n\g<0>\n```", inspect.cleandoc(text))) if text else None


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("pullback")
