"""Writes docs/reference.md from the `__all__` of each public module: `python tools/reference.py`."""

import inspect
from pathlib import Path

import pullback as pb

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
HEADER = """# Reference

Every public name, with its arguments and the first paragraph of its `help()`.
`python tools/reference.py` writes this page.
"""


def summary(thing):
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())


def is_ours(thing):
    return callable(thing) and getattr(thing, "__module__", "").startswith("pullback")


def arguments(function, method):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters[method:]))


def entry(name, thing, method=False):
    """Only a class's own docstring counts, as one that it inherits describes another."""
    text = summary(thing) if thing.__doc__ or not inspect.isclass(thing) else ""
    made_by_users = (
        callable(thing) and thing is not pb.Array and not (inspect.isclass(thing) and issubclass(thing, Warning))
    )
    return f"- `{name}{arguments(thing, method) if made_by_users else ''}`" + f": {text}" * bool(text)


def members(cls, public):
    """Leaves out those that it has from a `public` base, unless it documents them afresh."""
    bases = [base for base in cls.__mro__[1:] if any(base is x for x in public)]
    found = {name: inspect.getattr_static(cls, name) for name in dir(cls) if name[0] != "_" and hasattr(cls, name)}
    lines = []
    for name, x in found.items():
        inherited = any(hasattr(base, name) for base in bases) and not (name in vars(cls) and x.__doc__)
        if (is_ours(x) or isinstance(x, property)) and not inherited:
            lines.append("  " + entry(f".{name}", x, method=True))
    return lines


def section(title, module, names):
    things = {name: getattr(module, name) for name in sorted(names, key=str.casefold)}
    plain = [name for name, x in things.items() if not is_ours(x) and not inspect.ismodule(x)]
    if module is pb.scipy.special:
        plain += [name for name, x in things.items() if x is getattr(pb.special, name, None)]
    lines = [f"\n## {title}\n"]
    for name, x in things.items():
        if is_ours(x) and name not in plain:
            main = getattr(x, "__name__", name)
            lines += [f"- `{name}`: `{main}`." if main != name and things.get(main) is x else entry(name, x)]
            lines += members(x, things.values()) if inspect.isclass(x) else []
    lines += ["\nAlso " + ", ".join(f"`{name}`" for name in plain) + "."] * bool(plain)
    for name, x in things.items():
        lines += section(f"{title}.{name}", x, x.__all__) if inspect.ismodule(x) else []
    return lines


def page():
    lines = section("pb: arrays and transforms", pb, set(pb.__all__) - set(pb.numpy.__all__))
    lines += section("pb: array functions", pb, [*pb.numpy.__all__, "bfloat16"])
    for name in pb._SUBMODULES:
        lines += section(f"pb.{name}", getattr(pb, name), getattr(pb, name).__all__)
    return HEADER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
