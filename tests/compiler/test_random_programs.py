"""Random programs give the same results compiled, eager, and with a stand-in for each transform.

To search further, and cut each failing program down to a short reproducer, use `make search`, or:

    PYTHONPATH=tests python tests/compiler/test_random_programs.py MINUTES [FIRST_SEED]
"""

import ctypes
import functools
import itertools
import math
import mmap
import multiprocessing
import random
import re
import sys
import time
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import pullback as pb
from compiler.random_programs import Unfinished, generate
from compiler.random_source import CASES, FLOATS, TRANSFORMS, Function, Program, chained, listed, namespace
from primitives.table import borrowed
from pullback.core.primitive import PRIMITIVES, Primitive
from pullback.primitives.shape import reduce_sum
from pullback.transforms.control_flow import call
from pullback.transforms.rolling import arrays

SEEDS = range(120)
VARYING_SEEDS = range(8)
SERVICE_SEEDS = range(6)
MOST_SKIPPED = 0.1  # the share of the checks of those seeds that may be skipped
MOST_LANES = 40  # that the stand-in for `vmap` runs, one by one

FORMS = {  # what the programs of those seeds must hold between them
    "convolve": r"pb\.convolve\(",
    "correlate": r"pb\.correlate\(",
    "conv1d": r"nn\.conv1d\(",
    "conv2d": r"nn\.conv2d\(",
    "conv_transpose2d": r"nn\.conv_transpose2d\(",
    "uniform index": r"\[(:, )*np\.(zeros|full)\(\(\d",
    "repeated index": r"np\.arange\(\d\d+\)\.reshape\([^/]*// (2|16) %",
    "partly uniform index": r"np\.indices\(",
    "gather at the counter, in 32 lanes or more": r"\[t \+ np\.(zeros|full)\(\((3[2-9]|64|130),",
    "scatter at the counter": r"(added|assigned)\(y, t \+ ",
    "index at the counter of any loop": r"\[(:, )*(\d - )?v\d+ \+ (np\.|data)",
    "custom_jvp around any function": r"custom_jvp\(",
    "custom_vjp around any function": r"custom_vjp\(",
    "jvp rule": r"jvp_rule\(",
    "vjp rule": r"vjp_rule\(",
    "loop in a rule": r"_rule\(.*fori_loop\(",
    "long float32 loop": r"fori_loop\(0, 40, .*'float32'",
}


class Skipped(Exception):
    """A check can say nothing about a program. The argument is the reason, by which the search counts them."""


def python_while(cond, body, state, checkpoints=None):
    while cond(state):
        state = body(state)
    return state


def python_fori(lower, upper, body, state):
    for i in range(lower, int(upper)):
        state = body(pb.asarray(i), state)
    return state


def python_scan(body, state, xs, reverse, checkpoints=None):
    ys = [None] * len(xs)
    for k in range(len(xs))[:: -1 if reverse else 1]:
        state, ys[k] = body(state, xs[k])
    return state, pb.stack(ys)


def python_vmap(f, in_axes, out_axis):
    def mapped(*args):
        lanes = zip(*(pb.unstack(x, axis=axis) for x, axis in zip(args, in_axes, strict=True)), strict=True)
        return pb.stack([f(*lane) for lane in lanes], axis=out_axis)

    return mapped


def without_a_rule(linear):
    """What `jvp_rule` makes, with the same value and the same derivatives of every order."""

    def f(x, y):
        followed = linear(pb.sin(x) * y)
        return pb.stop_gradient(pb.tanh(x) + y) + (followed - pb.stop_gradient(followed))

    return f


def transposed(linear):
    return lambda t: pb.vjp(linear, pb.zeros(t.shape, t.dtype))[1](t)[0]


# Control flow is Python's own, a wrapper does nothing, and a derivative is taken by another route.
STAND_INS = {
    **dict.fromkeys(["jit", "checkpoint", "custom_jvp", "custom_vjp"], lambda f: f),
    "jvp_rule": lambda *steps: without_a_rule(functools.partial(chained, steps)),
    "vjp_rule": lambda *steps: without_a_rule(transposed(functools.partial(chained, steps))),
    "taped": lambda f: lambda x: (pb.stop_gradient(f(x)), pb.grad(f)(x)),
    "jacfwd": pb.jacrev,
    "jacrev": pb.jacfwd,
    "hessian": lambda f: pb.jacrev(pb.grad(f)),
    "hvp": lambda f, x, v: pb.grad(lambda x: pb.jvp(f, x, v)[1])(x),
    "linearize": lambda f, x: (None, lambda v: pb.jvp(f, x, v)[1]),
    "while_loop": python_while,
    "fori_loop": python_fori,
    "scan": python_scan,
    "cond": lambda predicate, yes, no, x: yes(x) if predicate else no(x),
    "switch": lambda index, branches, x: branches[min(max(int(index), 0), len(branches) - 1)](x),
    "vmap": python_vmap,
    "custom_root": lambda f, guess, solve, tangent_solve: solve(f, guess),
    "custom_linear_solve": lambda matvec, b, solve: solve(matvec, b),
    "fixed_point": lambda f, x: f(f(x)),
}


def load(program, **changes):
    names = namespace(**changes)
    exec(str(program), names)
    return names["f"], names["args"]


def run(f, args):
    pb.random.seed(0)
    return [np.asarray(y) for y in f(*map(pb.asarray, args))]


def distance(a, b):
    with np.errstate(all="ignore"):
        apart = np.abs(a.astype(float) - b) if a.dtype.kind == "f" else np.inf
    return np.where((a == b) | ((a != a) & (b != b)), 0, np.nan_to_num(apart, nan=np.inf, posinf=np.inf))


@contextmanager
def sums_rounded_otherwise(generator):
    """Eager sums err as they might in another order: by about the square root of their length, in roundings."""
    usual = reduce_sum.compute

    def rounded(x, axes):
        if x.dtype.name not in FLOATS or not x.size:
            return usual(x, axes)
        total = x.sum(axes, np.float64)  # NumPy adds rows one by one, which is worse than compiled code
        error = min(np.finfo(x.dtype).eps, 2.0**-23) * math.sqrt(x.size // total.size)
        return (total * (1 + error * generator.uniform(-1, 1, total.shape))).astype(x.dtype)

    with mock.patch.object(reduce_sum, "compute", rounded):
        yield


def nudged_runs(f, args, epsilon):
    """The results of `f` as they might be if its arguments and its sums were rounded otherwise."""
    generator = np.random.default_rng(0)
    nudge = lambda x: (x * (1 + 4 * epsilon * generator.uniform(-1, 1, x.shape))).astype(x.dtype)
    while True:
        with sums_rounded_otherwise(generator):
            results = run(f, [nudge(x) if x.dtype.kind == "f" else x for x in args])
        yield results


class Comparison:
    """One result. Its elements may be off by the rounding of a long sum, or by what earlier rounding does to them.

    However sensitive an element is, half of its digits must agree: with the expected value or, since a comparison or a
    `floor` may jump, with that of a nudged run. Digits are counted from the largest element, or from 1.
    """

    def __init__(self, got, expected, rounding, epsilon):
        self.got, self.expected = got, expected
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
        self.error = self.nearest = distance(got, expected)
        self.explained, self.cap = rounding * scale, math.sqrt(epsilon) * scale

    def widen(self, moved):
        self.explained = np.maximum(self.explained, 4 * distance(moved, self.expected))
        self.nearest = np.minimum(self.nearest, distance(self.got, moved))

    @property
    def wrong(self):
        return self.error > self.explained

    @property
    def agrees(self):
        return not np.any(self.wrong | (self.nearest > self.cap))


def compare(got, f, args, program):
    epsilon = next((float(np.finfo(dtype).eps) for dtype in FLOATS if dtype in str(program)), 2.0**-52)
    largest = max(math.prod(shape) for shape, _ in program.types.values())
    rounding = 8 * epsilon + (20 + 2 * largest**0.5) * min(epsilon, 2.0**-23)
    expected = run(f, args)
    assert [(y.shape, y.dtype) for y in got] == [(y.shape, y.dtype) for y in expected]
    results = [Comparison(*pair, rounding, epsilon) for pair in zip(got, expected, strict=True)]
    others = nudged_runs(f, args, epsilon)
    for _ in range(24):
        if all(result.agrees for result in results):
            return
        for result, moved in zip(results, next(others), strict=True):
            result.widen(moved)
    for k, result in enumerate(results):
        if (wrong := result.wrong).any():
            index, count = tuple(np.argwhere(wrong)[0].tolist()), f"{wrong.sum()} of {wrong.size} differ"
            raise AssertionError(f"result {k} at {index} is {got[k][index]}, not {expected[k][index]}; {count}")
    if not all(result.agrees for result in results):
        raise Skipped("rounding alone changes more than half of a result's digits")


def fenced(x, at_end):
    """A copy that touches a page which may not be read, so that compiled code crashes if it strays."""
    page = mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (0, page + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0)
    copy = memory[page + (size - x.nbytes) * at_end :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return pb.asarray(copy, copy=False)


def check_compiled(program):
    f, args = load(program)
    compare(run(pb.jit(f), [fenced(x, at_end=k % 4 != 3) for k, x in enumerate(args)]), f, args, program)


def check_as_if_long(program):
    """Whatever their sizes, programs are rolled and functions are shared. The whole is one, and is called twice."""
    f, args = load(program)
    shared = pb.jit(f)
    twice = pb.jit(lambda *xs: (shared(*xs), shared(*xs)))
    with (
        mock.patch.multiple(arrays, _LONG=0, _LONG_TO_DIFFERENTIATE=0, _SHRINKS=0, _TRAFFIC=10**9),
        mock.patch.multiple(call, _TINY=0, _REPEATS=-1),
    ):
        got = run(lambda *xs: twice(*xs)[0], args)
    compare(got, f, args, program)


def check_dynamic(program):
    """Mapped over two lanes, and then over three by code that has room for more."""
    f, args = load(program)
    mapped = pb.vmap(lambda lane, *xs: (lane, *f(*xs)))
    lanes = lambda count: [np.arange(count), *(np.stack([x] * count) for x in args)]
    dynamic = pb.jit(mapped, dynamic=True)
    run(dynamic, lanes(2))
    compare(run(dynamic, lanes(3)), mapped, lanes(3), program)


def obstacle(program):
    """Why the stand-ins cannot run the program, if they cannot."""
    text = str(program)
    lengths = lambda pattern: [program.types[name][0][0] for name in re.findall(pattern, text)]
    lanes, trips = lengths(r"vmap\(.*\)\((v\d+), "), lengths(r"scan\(.*, (v\d+), reverse")
    if 0 in lanes + trips:
        return "Python's loop over nothing cannot tell the type of its results"
    if max(lanes, default=0) > MOST_LANES:
        return "too many lanes for a Python loop"
    if re.search(r"^ {8}.*(random|dropout)", text, re.MULTILINE):
        return "Python's loops do not split the random stream"
    return None


def check_transforms(program):
    if reason := obstacle(program):
        raise Skipped(reason)
    compare(run(*load(program)), *load(program, **STAND_INS), program)


def checks_of(program):
    """Without a transform to replace, the stand-ins would compare the program with itself."""
    replaceable = any(f"{name}(" in str(program) for name in STAND_INS)
    return [check_compiled, check_transforms] if replaceable else [check_compiled]


program_of = functools.cache(generate)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    """The next test counts the checks that have an obstacle. Any other skip is a failure."""
    program = program_of(seed)
    print(program)
    for check in [check_compiled] if obstacle(program) else checks_of(program):
        check(program)


def test_few_checks_are_skipped():
    checks = [(check, program) for program in map(program_of, SEEDS) for check in checks_of(program)]
    skipped = Counter(reason for check, p in checks if check is check_transforms and (reason := obstacle(p)))
    assert skipped.total() <= MOST_SKIPPED * len(checks), skipped


@pytest.mark.parametrize(
    ("formula", "got", "outcome"),
    [
        ("(v0 - 1) * 1e4", 1e-12, None),  # within what rounding does to it
        ("(v0 - 1) * 1e4", 1e-9, AssertionError),
        ("(v0 - 1) * 1e15", 0.01, Skipped),  # within that too, but beyond the cap
        ("pb.floor(v0)", 0.0, None),  # the other side of a jump
        ("pb.floor(v0)", 0.5, Skipped),
        ("(v0 >= 1) * 1", 7, Skipped),
    ],
)
def test_the_tolerance_has_a_cap(formula, got, outcome):
    program = Program(Function("f", "", (), listed([formula])), {"v0": ((), "float64")})
    with pytest.raises(outcome) if outcome else nullcontext():
        compare([np.asarray(got)], load(program)[0], [np.ones(())], program)


@pytest.mark.parametrize("seed", range(12))
def test_random_program_as_if_it_were_long(seed):
    program = program_of(seed)
    print(program)
    check_as_if_long(program)


@pytest.mark.parametrize("seed", range(4))
def test_random_program_with_a_dynamic_length(seed):
    program = program_of(seed)
    print(program)
    check_dynamic(program)


@pytest.mark.parametrize("seed", VARYING_SEEDS)
def test_random_program_with_run_time_lengths(seed):
    program = program_of(seed, varying=True)
    print(program)
    for check in [check_compiled] if obstacle(program) else checks_of(program):
        check(program)


@pytest.mark.parametrize("seed", SERVICE_SEEDS)
def test_random_program_with_solvers_and_calls_of_python(seed):
    program = program_of(seed, services=True)
    print(program)
    for check in [check_compiled] if obstacle(program) else checks_of(program):
        check(program)


def test_every_varying_form_is_in_some_program():
    text = "\n".join(str(program_of(seed, varying=True)) for seed in VARYING_SEEDS)
    keys = [r"\):\(", r"\):2\]", r"\):-1\]", r"v\d+\]", r"pb\.nonzero", r"pb\.unique", r"pb\.arange\(\("]
    forms = [*(rf"np\.s_\[[^\]]*{key}" for key in keys), r"assigned\(v\d+, np\.s_", "vecdot", r"zeros_like\(v"]
    assert [pattern for pattern in forms if not re.search(pattern, text)] == []


FEATURED = [x for x in PRIMITIVES if x not in ("lapack", "in_blocks")]  # test_chains has random programs of the latter
# A GPU needs no stack_length where each lane has a thread.
ONLY_ON_CPU = {"stack_length", *(primitive.name for primitive in borrowed())}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.on_cpu] * (x in ONLY_ON_CPU)) for x in FEATURED])
def test_every_primitive_in_a_random_program(name, monkeypatch):
    """Only the compiler makes `lapack`, out of a complex factorisation such as `eig`, shelves and `fourier_parts`."""
    featured = "reverse_postponed" if name in ("shelve", "unshelve") else name.removesuffix("_parts")
    program, called, original = generate(name, featured=featured), set(), Primitive.__call__
    print(program)
    monkeypatch.setattr(
        Primitive, "__call__", lambda self, *xs, **params: called.add(self) or original(self, *xs, **params)
    )
    check_compiled(program)
    assert PRIMITIVES[name] in called


def test_every_transform_is_in_some_program():
    exported = {name for name in pb.__all__ if ".functional." in getattr(getattr(pb, name), "__module__", "")}
    assert "scan" in exported
    text = "".join(str(program_of(seed)) for seed in SEEDS)
    text += "".join(str(program_of(seed, services=True)) for seed in SERVICE_SEEDS)
    assert {name for name in {*exported, *TRANSFORMS, "taped"} if f"{name}(" not in text} == set()


def test_every_form_is_in_some_program():
    text = "\n".join(str(program_of(seed)) for seed in SEEDS)
    assert [name for name, pattern in FORMS.items() if not re.search(pattern, text)] == []


@pytest.mark.parametrize("rule", ["jvp_rule", "vjp_rule"])
def test_some_program_depends_on_its_rule(rule):
    def depends(program):
        ignoring = load(program, **{rule: lambda *steps: lambda x, y: pb.tanh(x) + y})
        return any(np.any(distance(a, b) > 0.01) for a, b in zip(run(*load(program)), run(*ignoring), strict=True))

    assert any(depends(program) for program in map(program_of, SEEDS) if rule in str(program))


def attempt(check, program):
    """None, a `Skipped`, or the text of what went wrong. The check runs in its own process, which may crash or hang."""
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def child():
        try:
            check(program)
        except Skipped as skipped:
            messages.put(skipped)
        except Exception:
            messages.put(traceback.format_exc(limit=-3)[-2000:])

    process = context.Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    process.join()
    if process.exitcode:
        return f"Signal: {-process.exitcode}"
    return None if messages.empty() else messages.get()


def without_a_statement(function):
    """Each way to drop one statement, at any depth. What it defined becomes an argument."""
    for k, statement in reversed(list(enumerate(function.body))):
        before, after = function.body[:k], function.body[k + 1 :]
        yield replace(function, body=before + after)
        for j, inner in enumerate(statement.functions):
            for smaller in without_a_statement(inner):
                functions = (*statement.functions[:j], smaller, *statement.functions[j + 1 :])
                yield replace(function, body=(*before, replace(statement, functions=functions), *after))


def simpler(program):
    whole = program.function
    single = (replace(whole, result=listed([name])) for statement in whole.body for name in statement.targets)
    results = whole.result.strip("(,)").split(", ")
    fewer = (replace(whole, result=listed(other for other in results if other != name)) for name in results)
    for function in (*single, *fewer, *without_a_statement(whole)):
        yield replace(program, function=function.pruned())


def shrink(check, program, message):
    kind = lambda message: isinstance(message, str) and message.splitlines()[-1].split(":")[0]
    for candidate in simpler(program):
        size = lambda p: len("".join(p.function.lines()))
        if size(candidate) < size(program) and kind(found := attempt(check, candidate)) == kind(message):
            return shrink(check, candidate, found)
    return program, message


def search(minutes, first=None):
    pb.jit(pb.special.erf)(1.0), pb.special.erf(1.0)  # imports everything once, ahead of the forks
    first = random.randrange(2**32) if first is None else first
    checks, failures, skipped, end = 0, 0, defaultdict(list), time.monotonic() + 60 * minutes
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
        try:
            program = generate(seed, None if seed % 4 else sorted(CASES)[seed // 4 % len(CASES)], seed % 3 == 0)
        except Unfinished as unfinished:
            (program,) = unfinished.args
        for check in (*checks_of(program), check_as_if_long):
            checks += 1
            if isinstance(message := attempt(check, program), Skipped):
                skipped[str(message)].append(seed)
            elif message:
                failures += 1
                print(f"# seed {seed} fails {check.__name__}", *shrink(check, program, message), sep="\n", flush=True)
    print(f"{failures} failures in the {seed + 1 - first} programs from seed {first}")
    print(f"{sum(map(len, skipped.values()))} of their {checks} checks were skipped")
    for reason, seeds in skipped.items():
        print(f"{len(seeds):6}: {reason} (first at seed {seeds[0]})")
    return failures > 0


if __name__ == "__main__":
    sys.exit(search(*map(int, sys.argv[1:])))
