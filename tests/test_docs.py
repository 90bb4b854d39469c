"""Runs the examples in the README and the manual pages, and follows their links.

A page's `python` and `pycon` blocks run in order in one namespace. In `pycon` output, `...` matches any text.
"""

import doctest
import linecache
import operator
import re
import textwrap
from pathlib import Path

import pytest

import pullback as pb

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_examples(page):
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for block in FENCED.finditer(text):
        language, code, line = block[1], textwrap.dedent(block[2]), text.count("\n", 0, block.start(2))
        if language == "python":
            cell, lines = f"{page}#{line}", ["\n"] * line + code.splitlines(True)  # so tracebacks give the page's lines
            linecache.cache[cell] = 0, None, lines, cell  # as a notebook keeps its source
            exec(compile("".join(lines), cell, "exec"), namespace)
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            session.globs = namespace  # the parser would copy it
            report = []
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
            assert not runner.run(session, out=report.append, clear_globs=False).failed, "".join(report)


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@each_page
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_wrong_output_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n```pycon\n>>> y = x + 1\n```\n```pycon\n>>> y\n3\n```\n")
    with pytest.raises(AssertionError, match=r"(?s)line 8.*Got:\s+2"):
        run_examples(page)


def test_the_names_that_the_porting_page_gives_exist():
    names = re.findall(r"\bpb\.([\w.]*\w)", (ROOT / "docs" / "porting.md").read_text(encoding="utf-8"))
    assert len([operator.attrgetter(name)(pb) for name in names]) > 50
