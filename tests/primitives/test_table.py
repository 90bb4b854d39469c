"""What must hold for every primitive, on the examples of `table`."""

import itertools
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import pullback as pb
from primitives.table import arity, borrowed, edge_values, listed, load
from pullback.backends.cpu import llvm
from pullback.backends.cpu.executable import emit
from pullback.compiler.lower.blocks import in_blocks
from pullback.compiler.lower.lapack import complex_call
from pullback.compiler.lower.operations import RULES
from pullback.core.primitive import PRIMITIVES, Primitive
from pullback.core.staging import stage_closed
from pullback.core.types import finfo, is_float, type_of
from pullback.primitives.elementwise import Elementwise
from pullback.sparse_kernels.expansion import expand

CASES, PLAIN = load()
REGISTERED = list(PRIMITIVES.values())  # before any test declares one of its own
ONLY_COMPILED = [complex_call]  # the cases of the complex factorisations run it
ONLY_COMPILED += [PRIMITIVES["fourier_parts"]]  # and that of `fourier` this
ONLY_COMPILED += [in_blocks]  # tests/compiler/test_chains.py runs it
# These are gone before a program is lowered.
ONLY_COMPILED += [PRIMITIVES["shelve"], PRIMITIVES["unshelve"]]  # and that of `reverse_postponed` these
REWRITTEN = [PRIMITIVES[name] for name in ("compiled_call", "custom_call", "store", "stored_rows")]
REWRITTEN += [PRIMITIVES[name] for name in ("argmax", "argmin", "complex", "conj", "eig", "imag")]
TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-5, "float64": 1e-12}
# What the sign of a zero result is, these do not promise, or NumPy's own depends on the processor.
UNSIGNED_ZEROS = {"add_terms", "scale", "maximum", "minimum", "relu"}


def each(cases):
    return pytest.mark.parametrize("case", list(cases), ids=lambda case: case.primitive.name)


def floats(arrays):
    return [x for x in arrays if x.dtype.kind == "f"]


def in_floats(case):
    """The case as a function from its float64 operands to its float results, and those operands."""
    args = case.arguments("float64")

    def f(*values):
        given = iter(values)
        return floats(case(*(next(given) if x.dtype.kind == "f" else x for x in args)))

    return f, floats(args)


def is_differentiable(case):
    if np.dtype("float64") not in case.dtypes or not case.order:
        return False
    f, args = in_floats(case)
    return bool(args and f(*args))


DIFFERENTIABLE = list(filter(is_differentiable, CASES))
# The automatic cases of one primitive differ only in their values, so one of them is enough to compile.
DISTINCT = list({case.primitive if case.primitive in PLAIN else case: case for case in CASES}.values())
WRITTEN = [case for case in CASES if case.primitive not in PLAIN]


def assert_close(results, references):
    for got, expected in zip(map(np.asarray, results), map(np.asarray, references), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if is_float(got.dtype):
            largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
            np.testing.assert_allclose(
                got.astype(float), expected.astype(float), 0, TOLERANCES[got.dtype.name] * largest
            )
        else:
            np.testing.assert_array_equal(got, expected)


def test_every_primitive_has_a_case():
    covered = {case.primitive for case in CASES} | set(ONLY_COMPILED) | set(borrowed())
    assert not [p for p in REGISTERED if p not in covered], "add these to a file in tests/primitives/cases"


def omissions(primitive):
    """The parts of the contract in `Primitive` that it lacks."""
    own = lambda method: getattr(type(primitive), method) is not getattr(Primitive, method)
    found = [name for name in Primitive.__annotations__ if not hasattr(primitive, name)]
    if own("eagerly") or own("__call__") or primitive in ONLY_COMPILED:
        found = [name for name in found if name != "compute"]
    found += [rule for rule in ("jvp", "batch") if primitive.transformable and not own(rule)]
    if not (primitive.expand or primitive in RULES or primitive in REWRITTEN or isinstance(primitive, Elementwise)):
        found.append("a lowering")
    return found


@pytest.mark.parametrize("primitive", REGISTERED, ids=str)
def test_every_primitive_keeps_the_contract(primitive):
    assert not omissions(primitive)


def test_what_a_primitive_leaves_out_is_noticed(monkeypatch):
    monkeypatch.setattr("pullback.core.primitive.PRIMITIVES", {})
    lacking = ["work", "fails_on", "keeps_zeros", "compute", "infer", "jvp", "batch", "a lowering"]
    assert omissions(Primitive("bare")) == lacking
    with pytest.raises(TypeError, match="cost"):
        Elementwise("priceless", np.sin)


@each(case for case in DISTINCT if case in DIFFERENTIABLE and case.primitive.keeps_zeros)
def test_a_zero_cotangent_stays_zero_beside_nans(case):
    f, args = in_floats(case)
    outs, pullback = pb.vjp(f, *(np.full_like(x, np.nan) for x in args))
    assert not any(np.any(ct) for ct in pullback([np.zeros(y.shape, y.dtype) for y in outs]))


@each(case for case in DISTINCT if not case.through)
def test_only_a_primitive_that_says_so_raises(case):
    """On operands that make a matrix singular, an exponent negative and a divisor zero."""
    for dtype, number in itertools.product(case.dtypes, (0, -1)):
        given = zip(case.arguments(dtype), case.operands, strict=True)
        args = [np.full(x.shape, number).astype(dtype) if isinstance(shape, tuple) else x for x, shape in given]
        try:
            case(*args)
        except (ValueError, IndexError):
            assert case.primitive.can_fail(args)


@pytest.mark.on_cpu  # a GPU needs no stack_length where each lane has a thread
@each(case for case in CASES if case.through)
def test_a_case_reaches_its_primitive(case, monkeypatch):
    kind, called = type(case.primitive), []
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, *args, **params: called.append(self) or call(self, *args, **params)
    )
    case(*case.arguments(case.dtypes[-1]))
    assert case.primitive in called


@each(CASES)
def test_values_and_types(case):
    for dtype in case.dtypes:
        args = case.arguments(dtype)
        with np.errstate(all="ignore"):
            expected = listed(case.reference(*args))
            if args:
                pb.testing.check_forward(case, case.reference, args)
        assert_close(case(*args), expected)
        if not case.through:
            inferred = case.primitive.infer(*map(type_of, args), **case.params)
            assert (inferred if case.primitive.multiple else [inferred]) == [type_of(np.asarray(y)) for y in expected]


@each(case for case in DIFFERENTIABLE if case.primitive.name != "stop_gradient")
def test_derivatives_match_differences(case):
    pb.testing.check_grads(*in_floats(case), order=case.order)


@each(case for case in DISTINCT if case in DIFFERENTIABLE and case.primitive.name != "stop_gradient")
def test_the_native_gradient_matches_differences(case):
    pb.testing.check_backward(*in_floats(case))


@each(DIFFERENTIABLE)
def test_reverse_mode_is_the_transpose_of_forward_mode(case):
    (f, args), random = in_floats(case), np.random.default_rng(1)
    tangents = [random.standard_normal(x.shape) for x in args]
    outs, pushed = pb.jvp(f, args, tangents)
    cotangents = [random.standard_normal(y.shape).astype(y.dtype) for y in outs]
    pulled = pb.vjp(f, *args)[1](cotangents)
    left, right = (
        np.concatenate([np.ravel(np.asarray(a, float) * b) for a, b in zip(*pair, strict=True)])
        for pair in ((pushed, cotangents), (pulled, tangents))
    )
    assert abs(left.sum() - right.sum()) <= TOLERANCES[outs[0].dtype.name] * np.abs(left).sum()


@each(case for case in DISTINCT if case.operands)
def test_vmap_matches_a_python_loop(case):
    dtype = "float64" if np.dtype("float64") in case.dtypes else case.dtypes[-1]
    lanes = [case.arguments(dtype, seed) for seed in range(3)]
    # Fixed indices and masks are the same for every seed, so one lane has them backwards.
    lanes[1] = [x if x.dtype.kind == "f" else np.flip(x) for x in lanes[1]]
    for axes in itertools.product([-1, None], repeat=len(case.operands)):
        if -1 in axes:
            rows = [
                [x if axis else first for x, first, axis in zip(lane, lanes[0], axes, strict=True)] for lane in lanes
            ]
            args = [np.stack(xs, -1) if axis else xs[0] for xs, axis in zip(zip(*rows, strict=True), axes, strict=True)]
            expected = [np.stack(ys) for ys in zip(*(case(*row) for row in rows), strict=True)]
            assert_close(pb.vmap(case, axes)(*args), expected)
            empty = pb.vmap(case, axes)(*(x[..., :0] if axis else x for x, axis in zip(args, axes, strict=True)))
            assert_close(empty, [y[:0] for y in expected])


def in_every_dtype(case):
    return lambda operands: [y for args in operands for y in case(*args)]


@each(WRITTEN)
def test_compiled_matches_eager(case):
    f = in_every_dtype(case)
    compiled = pb.jit(f)
    for seed in range(4):
        operands = [case.arguments(dtype, seed, edges=case.edges and seed > 0) for dtype in case.dtypes]
        assert_close(compiled(operands), f(operands))


@each(case for case in DISTINCT if case in DIFFERENTIABLE)
def test_compiled_derivatives_match_eager(case):
    f, args = in_floats(case)

    def both_modes(*args):
        outs, pullback = pb.vjp(f, *args)
        return [*pullback(outs), *pb.jvp(f, args, args)[1]]

    assert_close(pb.jit(both_modes)(*args), both_modes(*args))


def edge_grid(case, dtype):
    """Every combination of edge values: those that the primitive accepts, and the first that it refuses, if any."""
    grid = np.array(list(itertools.product(edge_values(dtype), repeat=arity(case.primitive))), dtype)
    try:
        case(*grid.T)
    except ValueError:
        accepted = (grid >= 0)[:, -1]
        return grid[accepted], grid[~accepted][0]
    return grid, None


def assert_within_rounding(got, expected, primitive, operands):
    ulps = 64 if hasattr(scipy.special, primitive.name) and not hasattr(np, primitive.name) else 8  # ours and theirs
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    right = got == expected
    if is_float(got.dtype):
        with np.errstate(all="ignore"):
            ulp = np.spacing(np.minimum(np.abs(expected), finfo(got.dtype).max / 2))
            right |= np.abs(got - expected) <= (1 if got.itemsize == 2 else ulps) * ulp
        right &= (np.signbit(got) == np.signbit(expected)) | (primitive.name in UNSIGNED_ZEROS)
        right |= np.isnan(got) & np.isnan(expected)
    assert right.all(), f"{got.dtype}: {operands[~right][:5]} give {got[~right][:5]}, not {expected[~right][:5]}"


@each(case for case in DISTINCT if case.primitive in PLAIN)
def test_compiled_elementwise_matches_eager_at_the_edges(case):
    grids, refused = zip(*(edge_grid(case, dtype) for dtype in case.dtypes), strict=True)
    vectors = pb.jit(lambda grids: [case(*grid)[0] for grid in grids])
    for got, grid in zip(vectors([list(grid.T) for grid in grids]), grids, strict=True):
        assert_within_rounding(got, case(*grid.T)[0], case.primitive, grid)

    for row in (row for row in refused if row is not None):
        with pytest.raises(ValueError, match="negative"):
            vectors([list(row)])

    # Scalars take other instructions than vectors, and a constant operand invites rewrites.
    for grid in (grid for grid in grids if grid.dtype.name in ("float32", "int32")):
        scalars = pb.jit(lambda rows: pb.scan(lambda n, row: (n + 1, case(*row)[0]), 0, rows)[1])(grid)
        assert_within_rounding(scalars, case(*grid.T)[0], case.primitive, grid)
        if grid.shape[1] == 2:
            x, numbers = np.unique(grid[:, 1]), np.array([0, 1, 2, 3, 0.5, -1][: 4 + 2 * (grid.dtype.kind == "f")])
            constants = lambda x, cs=numbers.astype(grid.dtype): [y for c in cs for y in case(x, c) + case(c, x)]  # noqa: B008
            for got, expected in zip(pb.jit(constants)(x), constants(x), strict=True):
                assert_within_rounding(got, expected, case.primitive, x)


@pytest.mark.parametrize("primitive", dict.fromkeys(case.primitive for case in CASES), ids=str)
def test_an_object_is_emitted_for_aarch64(primitive):
    case = max((case for case in DISTINCT if case.primitive is primitive), key=lambda case: len(case.dtypes))
    dtypes = [
        dtype for dtype in case.dtypes if dtype.name in ("bool", "int32", "bfloat16", "float16", "float32", "float64")
    ]
    operands = [case.arguments(dtype) for dtype in dtypes or case.dtypes]

    def flat(*values):
        given = map(pb.Array, values)
        return [y._read() for args in operands for y in case(*(next(given) for _ in args))]

    program = expand(stage_closed(flat, [type_of(x) for args in operands for x in args]), ()).program
    code = llvm.compile_objects([str(emit(program, llvm.AARCH64).module)], llvm.AARCH64)[0]
    assert (code[:4], code[18]) == (b"\x7fELF", 183)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or "PULLBACK_CPU" in os.environ or llvm.host_target().vector_bytes != 64,
    reason="the processor has no AVX2, or the other tests already compile for it",
)
def test_the_same_with_avx2():
    programs = Path(__file__).parents[1] / "compiler" / "test_random_programs.py"
    tests = [f"{programs}::test_random_program[{seed}]" for seed in range(40)]
    command = [sys.executable, "-m", "pytest", "-q", __file__, *tests, "-k", "test_compiled or test_random_program"]
    done = subprocess.run(command, env=os.environ | {"PULLBACK_CPU": "avx2"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
