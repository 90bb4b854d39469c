"""What MkDocs adds to the pages in docs/: the reference, and a page for each program that they link to."""

import inspect
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

import pullback as pb

ROOT = Path(__file__).parents[2]
LINK_OUT_OF_DOCS = re.compile(r"\[([^][]*)\]\(\.\./([^)#]*)[^)]*\)")


def reference_pages():
    """The full names on each page of the reference, by the page's title."""
    functions = [*pb.numpy.__all__, "bfloat16", "topk"]
    pages = {
        "Transforms": full_names(set(pb.__all__) - {"Array", *functions}),
        "Array": ["pullback.Array"],
        "Array functions": full_names(functions),
    }
    for name in pb._SUBMODULES:
        pages |= module_pages(getattr(pb, name), name)
    return {title: names for title, names in pages.items() if names}


def module_pages(module, path):
    inner = [name for name in module.__all__ if inspect.ismodule(getattr(module, name))]
    pages = {f"pb.{path}": [f"pullback.{path}.{name}" for name in alphabetical(set(module.__all__) - set(inner))]}
    for name in inner:
        pages |= module_pages(getattr(module, name), f"{path}.{name}")
    return pages


def alphabetical(names):
    return sorted(names, key=lambda name: (name.startswith("_"), name.casefold(), name))


def full_names(names):
    return [f"pullback.{name}" for name in alphabetical(names)]


def address(title):
    return f"reference/{title.lower().replace(' ', '_')}.md"


def on_config(config):
    reference = next(section["Reference"] for section in config.nav if "Reference" in section)
    reference.append({"Every public name": [{title: address(title)} for title in reference_pages()]})


def on_files(files, config):
    for title, names in reference_pages().items():
        text = f"# {title}\n\n" + "".join(f"::: {name}\n\n" for name in names)
        files.append(File.generated(config, address(title), content=text))
    for program in sorted(ROOT.glob("examples/**/*.py")):
        path = program.relative_to(ROOT).as_posix()
        text = f"---\nsearch:\n  exclude: true\n---\n# {path}\n\n````python\n{program.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"{path}.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, files, **_):
    """A link to a file of the checkout leads to its page if it has one, and else becomes plain text."""

    def redirect(link):
        text, page = link[1], f"{link[2]}.md"
        return f"[{text}]({page})" if files.get_file_from_path(page) else text

    return LINK_OUT_OF_DOCS.sub(redirect, markdown)
