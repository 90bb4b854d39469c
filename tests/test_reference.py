"""The site's reference has every public name."""

import inspect
import runpy
from pathlib import Path

import griffe

import pullback as pb

TOOLS = Path(__file__).parents[1] / "tools" / "docs"


def public_things(module=pb, path="pullback"):
    for name in [*module.__all__, *getattr(module, "_SUBMODULES", ())]:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from public_things(thing, f"{path}.{name}")
        else:
            yield f"{path}.{name}", thing


def test_every_public_name_is_on_a_page_and_described():
    pages = runpy.run_path(str(TOOLS / "hooks.py"))["reference_pages"]()
    package = griffe.Module("pullback")
    runpy.run_path(str(TOOLS / "public_names.py"))["PublicNames"]().on_package(pkg=package)

    listed = [name for names in pages.values() for name in names]
    assert sorted(listed) == sorted({"pullback.bfloat16", *dict(public_things())})
    assert [package[name.removeprefix("pullback.")].path for name in listed] == listed
    assert set(package["Array"].members) == {name for name in dir(pb.zeros(1)) if not name.startswith("_")}
    assert [p.name for p in package["Array.swapaxes"].parameters] == ["axis1", "axis2"]
    assert "```pycon\n>>> " in package["scipy.integrate.solve_ivp"].docstring.value


def test_public_methods_and_properties_have_docstrings():
    members = {
        f"{path}.{name}": getattr(kind, name, None)
        for path, kind in public_things()
        if inspect.isclass(kind) and kind.__module__.startswith("pullback")
        for name in dir(kind)
        if not name.startswith("_")
    }
    wanted = {name: x for name, x in members.items() if inspect.isfunction(x) or isinstance(x, property)}
    assert "pullback.Array.shape" in wanted
    assert [name for name, x in wanted.items() if not inspect.getdoc(x)] == []
