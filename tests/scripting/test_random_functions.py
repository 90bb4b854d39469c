"""Random functions must give what CPython gives, and the derivatives that complex steps give, or else be refused.

`make search-script` runs this file, which then tries new seeds for a time and shrinks each function that fails.
"""

import ast
import contextlib
import copy
import io
import itertools
import linecache
import multiprocessing
import random
import re
import sys
import time
import traceback
import warnings
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytest

import pullback as pb
from scripting.complex_steps import STEP, UnsuitableError, complex_function
from scripting.random_functions import HEADER, arguments, generate

SEEDS = range(8)
INPUTS = 4
FLOATS = 4  # the arguments that come first, and have derivatives
NUMBER = re.compile(r"(?:np\.\w+\()?(-?\d+\.?\d*(?:e[-+]?\d+)?)\)?")
LEAVES = (ast.Name, ast.Constant, ast.Slice, ast.FormattedValue)
EXPECTED = (ArithmeticError, AssertionError, IndexError, RuntimeError, UnboundLocalError, ValueError)


class Run(NamedTuple):
    result: Any  # with the arguments as they are afterwards
    error: Exception | None
    printed: str


def run(f, args):
    args = copy.deepcopy(args)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            return Run((*f(*args), *args), None, printed.getvalue())
        except Exception as error:
            return Run(None, error, printed.getvalue())


def summary(result):
    """One number that depends on all in a result."""
    parts = (np.sum(x * np.cos(n + np.arange(np.size(x))).reshape(np.shape(x))) for n, x in enumerate(result))
    return sum(parts)


class Case(NamedTuple):
    args: tuple
    expected: Run
    direction: tuple
    slope: float | None  # of the summary, in that direction


class Subject:
    """A function, with the inputs that it can be judged on."""

    def __init__(self, source):
        self.source, text, namespace = source, f"{HEADER}\n\n{source}\n", {"__name__": "random_function"}
        file = f"<random function {hash(source)}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        exec(compile(text, file, "exec"), namespace)
        self.f, self.script = namespace["f"], pb.script(namespace["f"])

    def case(self, seed, has_twins=False):
        """With twins, the first two arguments are one array."""
        args, direction = arguments(seed), arguments(seed + 1000)[:FLOATS]
        stepped = [x + 1j * STEP * d for x, d in zip(args, direction, strict=False)]
        if has_twins:
            args, stepped[1] = (args[0], args[0], *args[2:]), stepped[0]
        with warnings.catch_warnings(action="error"):
            shadow = run(complex_function(HEADER, self.source), (*stepped, *args[FLOATS:]))
            if isinstance(shadow.error, UnsuitableError):
                return None
            expected = run(self.f, args)
        if expected.error:
            return Case(args, expected, direction, None) if isinstance(expected.error, EXPECTED) else None
        if [np.shape(x) for x in expected.result[:2]] != [(), (4,)]:  # shrinking has gone too far
            return None
        if shadow.error or not np.isclose((total := summary(shadow.result)).real, summary(expected.result), 1e-11):
            return None
        return Case(args, expected, direction, total.imag / STEP) if abs(total.imag) < 1e6 * STEP else None

    @cached_property
    def cases(self):
        return [case for case in map(self.case, range(INPUTS)) if case]

    @property
    def smooth(self):
        return [case for case in self.cases if case.slope is not None]

    def total(self, *args):
        args = [pb.array(x) if np.ndim(x) else x for x in args]
        return summary((*self.script(*args), *args))


def is_refusal(error):
    return isinstance(error, Exception) and str(error).startswith("script: ")


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, 1e-7, 1e-7)


def assert_same_text(found, expected):
    """A variable that is an int on one path and a float on another is printed as a float."""
    words = lambda text: NUMBER.sub("#", text).replace(" ", "")
    assert words(found) == words(expected), f"another text: {found!r} for {expected!r}"
    numbers = lambda text: list(map(float, NUMBER.findall(text)))
    np.testing.assert_allclose(numbers(found), numbers(expected), 1e-5, 1e-5)


def check_values(subject, cases=None):
    for args, expected, *_ in subject.cases if cases is None else cases:
        found = run(subject.script, args)
        if found.error and (is_refusal(found.error) or not expected.error):
            raise found.error
        if not expected.error:
            for pair in zip(found.result, expected.result, strict=True):
                assert_close(*pair)
            assert_same_text(found.printed, expected.printed)
            continue
        assert found.error, f"no {type(expected.error).__name__}"
        if not isinstance(found.error, kind := type(expected.error)):
            raise AssertionError(f"{type(found.error).__name__} in place of {kind.__name__}") from found.error
        if re.search("^at |bad|too much", str(expected.error)):
            assert_same_text(str(found.error), str(expected.error))
        assert_same_text(found.printed, expected.printed)


def check_twins(subject):
    check_values(subject, filter(None, [subject.case(0, has_twins=True)]))


def along(gradient, direction):
    return sum(np.sum(np.asarray(g) * d) for g, d in zip(gradient, direction, strict=True))


def check_grad(subject):
    for case in subject.smooth[:1]:
        assert_close(along(pb.grad(subject.total, range(FLOATS))(*case.args), case.direction), case.slope)


def check_jvp(subject):
    for args, expected, direction, slope in subject.smooth[-1:]:
        total = lambda *floats, args=args: subject.total(*floats, *args[FLOATS:])
        assert_close(pb.jvp(total, args[:FLOATS], direction), (summary(expected.result), slope))


def check_compiled_grad(subject):
    gradient = pb.jit(pb.grad(subject.total, range(FLOATS)))
    for case in subject.smooth:
        assert_close(along(gradient(*map(pb.asarray, case.args)), case.direction), case.slope)


def check_vmap(subject):
    if cases := subject.smooth:
        stacked = [np.stack(parts) for parts in zip(*(case.args for case in cases), strict=True)]
        totals, gradients = pb.vmap(pb.value_and_grad(subject.total, range(FLOATS)))(*stacked)
        for lane, case in enumerate(cases):
            assert_close(totals[lane], summary(case.expected.result))
            assert_close(along([g[lane] for g in gradients], case.direction), case.slope)


def check_loops(subject):
    """Only a loop over Python's objects may be unrolled."""
    for case in subject.smooth[:1]:
        for reason in subject.script.prepared(copy.deepcopy(case.args), {})[0].unrolled.values():
            assert reason.startswith("it goes over"), f"unrolled: {reason}"


DERIVATIVES = (check_compiled_grad, check_grad, check_jvp, check_vmap)
CHECKS = (check_values, check_loops, *DERIVATIVES, check_twins)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_function(seed):
    subject = Subject(generate(seed))
    assert subject.smooth
    for check in (check_values, check_loops, DERIVATIVES[seed % len(DERIVATIVES)]):
        check(subject)


class Finding(NamedTuple):
    check: Any
    kind: str  # the same for failures that look alike
    details: str = ""


def first_finding(source, checks):
    subject = Subject(source)
    if not subject.cases:
        return Finding(None, "skipped: no input suits it")
    for check in checks:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                check(subject)
        except Exception as error:
            text = re.sub(r" \(<random .*?\)", "", str(error).strip().partition("\n")[0])
            text = re.sub(r"\b([a-z]?\d+|0x\w+|[xyatnk](?= is))\b", "#", text)
            kind = f"refused: {text[8:]}" if is_refusal(error) else f"{type(error).__name__}: {text}"
            kind = kind.removeprefix("AssertionError: ").partition("text:")[0]
            return Finding(check, kind[:140], traceback.format_exc(limit=-4)[-1800:])
    return None


def attempt(source, checks):
    """In a process of its own, which may crash or hang."""
    context = multiprocessing.get_context("fork")
    findings = context.SimpleQueue()
    process = context.Process(target=lambda: findings.put(first_finding(source, checks)))
    process.start()
    process.join(240)
    process.kill()
    process.join()
    return Finding(None, f"exit code {process.exitcode}") if process.exitcode else findings.get()


def simpler(source):
    """Each way to drop a statement, to put its block in its place, or to put a part of an expression in its place."""
    tree = ast.parse(source)
    for kind in (ast.stmt, ast.expr):
        for parent in ast.walk(tree):
            for name, held in ast.iter_fields(parent):
                for position, node in reversed(list(enumerate(held if isinstance(held, list) else [held]))):
                    for new in (
                        replacements(node) if isinstance(node, kind) and name not in ("func", "format_spec") else ()
                    ):
                        whole = [*held[:position], *new, *held[position + 1 :]] if isinstance(held, list) else new[0]
                        setattr(parent, name, whole or [ast.Pass()] * (name == "body"))
                        yield ast.unparse(tree)
                        setattr(parent, name, held)


def replacements(node):
    if isinstance(node, ast.stmt):
        return [[], *([node.body, node.orelse] if isinstance(node, ast.If | ast.For | ast.While) else [])]
    if isinstance(node, LEAVES) or isinstance(getattr(node, "ctx", None), ast.Store):
        return []
    parts = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr) and not isinstance(x, ast.Slice)]
    return [[x] for x in (ast.Name("t"), ast.Name("x"), ast.Name("n"), *parts)]


def errors_of(source):
    """What CPython raises, on each input that suits the function."""
    with warnings.catch_warnings(action="error"):
        return [type(case.expected.error) for case in Subject(source).cases]


def shrunk(source, finding, seconds):
    end, tried, errors = time.monotonic() + seconds, set(), errors_of(source)
    source, skipped = ast.unparse(ast.parse(source)), 0
    while time.monotonic() < end:
        for position, candidate in enumerate(itertools.islice(simpler(source), skipped, None), skipped):
            if len(candidate) >= len(source) or candidate in tried or time.monotonic() > end:
                continue
            tried.add(candidate)
            try:
                if len(raised := errors_of(candidate)) < len(errors) or set(raised) - {*errors, type(None)}:
                    continue
            except Exception:  # it is no longer a function that takes these arguments
                continue
            found = attempt(candidate, [finding.check] if finding.check else CHECKS)
            if found and found.kind == finding.kind:
                source, finding, skipped = candidate, found, position
                break
        else:
            if not skipped:
                break
            skipped = 0
    return source, finding


def search(minutes, first=None, seconds_to_shrink=30):
    first_finding(generate(0), CHECKS)  # imports everything once, ahead of the forks
    first = random.randrange(2**32) if first is None else first
    seeds, end = defaultdict(list), time.monotonic() + 60 * minutes
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
        source = generate(seed)
        finding = attempt(source, (check_values, check_loops, check_compiled_grad, CHECKS[3 + seed % 4]))
        seeds[kind := finding.kind if finding else "right"].append(seed)
        is_allowed = kind.startswith(("right", "skipped", "refused", "unrolled"))
        if finding and not kind.startswith("skipped") and (not is_allowed or len(seeds[kind]) == 1):
            source, finding = shrunk(source, finding, seconds_to_shrink if len(seeds[kind]) < 4 else 0)
            name = finding.check.__name__ if finding.check else "a check"
            print(f"# seed {seed}, in {name}: {kind}", source, finding.details * (not is_allowed), sep="\n", flush=True)
    print(f"{sum(map(len, seeds.values()))} functions from seed {first}")
    for kind, alike in sorted(seeds.items(), key=lambda pair: -len(pair[1])):
        print(f"{len(alike):6} {kind} (seeds {', '.join(map(str, alike[:3]))})")
    return any(not kind.startswith(("right", "skipped", "refused", "unrolled")) for kind in seeds)


if __name__ == "__main__":
    sys.exit(search(*map(int, sys.argv[1:])))
