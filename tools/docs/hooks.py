"""What MkDocs adds to the pages in docs/: a page of the reference for each public module."""

import inspect
import re

from mkdocs.structure.files import File

import pullback as pb

PREAMBLE = "Examples assume `import numpy as np, pullback as pb`. The [glossary](../glossary.md) explains the terms."
LINK_OUT_OF_DOCS = re.compile(r"\[([^][]*)\]\(\.\./[^)]*\)")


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
        text = f"# {title}\n\n{PREAMBLE}\n\n" + "".join(f"::: {name}\n\n" for name in names)
        files.append(File.generated(config, address(title), content=text))


def on_page_markdown(markdown, page, **_):
    """The rest of the checkout is not on the site, so a link to it becomes plain text."""
    return markdown if page.file.src_uri.startswith("reference/") else LINK_OUT_OF_DOCS.sub(r"\1", markdown)
