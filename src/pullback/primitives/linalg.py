"""Solves and factorisations of batches of matrices, in 32 or 64 bits, real or complex, which LAPACK computes.

The operands of one primitive have the same leading axes. A matrix that holds a NaN or an infinity never reaches
LAPACK, which might not return: all its results are NaN. So are those of a matrix on which LAPACK fails, if the
operation has the parameter `lenient`, which its rules pass on. They follow Giles, "An extended collection of matrix
derivative results for forward and reverse mode algorithmic differentiation" (2008).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.errors import Place, error
from pullback.core.primitive import ALWAYS, NEVER, Params, Pullback, Work
from pullback.core.trace import thread
from pullback.core.types import DType, Shape, Type, Value, is_complex, is_float, real_dtype, type_of
from pullback.primitives import elementwise as ops
from pullback.primitives.complex_numbers import conjugated, magnitude, phase, real_part
from pullback.primitives.contraction import contract
from pullback.primitives.elementary import exp
from pullback.primitives.elementwise import cast, equal, less, less_equal, scale, where
from pullback.primitives.indexing import gather
from pullback.primitives.kinds import General, Rule
from pullback.primitives.probes import probe
from pullback.primitives.reduction import reduce_max, reduce_prod
from pullback.primitives.shape import (
    all_batched,
    broadcast_to,
    concatenate,
    embed,
    iota,
    kept,
    move_axis,
    reduce_sum,
    reshape_to,
    slice_axis,
)

PIVOT = np.dtype(np.int32)

SINGULAR = "the matrix is singular", "Use pb.linalg.lstsq or pinv, or add a small multiple of pb.eye(n)."
_INDEFINITE = "the matrix is not positive definite", "If rounding is the cause, add a small multiple of pb.eye(n)."
_UNCONVERGED = "the decomposition of the matrix did not converge", "Rescale its rows and columns."


def refusal(reason: tuple[str, str], place: Place | None) -> Exception:
    return error(np.linalg.LinAlgError, *reason, place)


def leniency() -> Params:
    """The parameters that `errstate` asks for, for an operation that the user is calling now."""
    return {"lenient": True} if thread.lenient else {}


def nan_of(dtype: DType) -> Value:
    """Both parts of a complex one are NaN."""
    return dtype.type(complex(math.nan, math.nan) if is_complex(dtype) else math.nan)


def flipped(x: Value) -> Value:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def adjoint(x: Value) -> Value:
    return conjugated(flipped(x))


def product(a: Value, *others: Value) -> Value:
    """The matrix product, from the left."""
    *batch, i, j, k = range(a.ndim + 1)
    for b in others:
        a = contract(a, b, labels=((*batch, i, k), (*batch, k, j), (*batch, i, j)))
    return a


def as_row(v: Value) -> Value:
    return reshape_to(v, (*v.shape[:-1], 1, v.shape[-1]))


def as_column(v: Value) -> Value:
    return reshape_to(v, (*v.shape, 1))


def as_matrix(number: Value) -> Value:
    return reshape_to(number, (*number.shape, 1, 1))


def mask(comparison: Rule, x: Value) -> Value:
    """Compares the column of each entry with its row: `less` marks what is below the diagonal."""
    return comparison(iota(count=x.shape[-1]), as_column(iota(count=x.shape[-2])))


def identity_like(x: Value) -> Value:
    return broadcast_to(cast(mask(equal, x), x.dtype), x.shape)


def _diagonal(x: Value) -> Value:
    positions, last = iota(count=x.shape[-1]), x.ndim - 1
    return move_axis(gather(move_axis(move_axis(x, last, 0), last, 0), positions, positions), 0, last - 1)


def columns_of(x: Value, start: int, stop: int) -> Value:
    return slice_axis(x, x.ndim - 1, start, stop - start)


def rows_of(x: Value, start: int, stop: int) -> Value:
    return slice_axis(x, x.ndim - 2, start, stop - start)


def reduced_along(reduction: Rule, x: Value, axis: int) -> Value:
    return reshape_to(reduction(x, axes=(x.ndim + axis,)), kept(x.shape, [x.ndim + axis]))


def inner(a: Value, b: Value) -> Value:
    return reduce_sum(scale(a, b), axes=(a.ndim - 2, a.ndim - 1))


def _imaginary(z: Value) -> Value:
    return z - cast(real_part(z), z.dtype)


def each_matrix(function: Rule, out: Type, *batches: Value) -> Value:
    result = np.empty(out.shape, out.dtype)
    for at in np.ndindex(batches[0].shape[:-2] if result.size else 0):
        result[at] = function(*(x[at] for x in batches))
    return result


class _Real(tuple[int, ...]):
    """The shape of a result that is real even if the matrix is complex."""


class OnMatrices(General):
    """`shapes(m, n, **params)` gives those of the results for one matrix. `failure` says why it may raise."""

    keeps_zeros, multiple = False, True

    def __init__(
        self, name: str, routine: Rule, shapes: Rule, tangent: Rule, failure: tuple[str, str] | None = None
    ) -> None:
        super().__init__(name, Work.FACTORISATION, self._compute, self._infer, self._lanes, tangent)
        self._routine, self._shapes, self.failure = routine, shapes, failure
        self.fails_on = ALWAYS if failure else NEVER

    def _infer(self, a: Type, *others: Type, lenient: bool = False, **params: Any) -> list[Type]:
        return [
            Type(a.shape[:-2] + shape, real_dtype(a.dtype) if isinstance(shape, _Real) else a.dtype)
            for shape in self._shapes(*a.shape[-2:], **params)
        ]

    def _lanes(self, args: Sequence[Value], batched: Sequence[bool], **params: Any) -> Any:
        return self(*all_batched(args, batched), **params)

    def _compute(self, a: Value, *others: Value, lenient: bool = False, **params: Any) -> list[Value]:
        if not np.isfinite(a).all():
            finite = np.isfinite(a).all((-2, -1))
            screened = np.where(finite[..., None, None], a, np.eye(*a.shape[-2:], dtype=a.dtype))
            results = self._compute(screened, *others, lenient=lenient, **params)
            return [
                np.where(finite.T, x.T, nan_of(x.dtype) if is_float(x.dtype) else x.dtype.type(1)).T for x in results
            ]
        try:
            return list(self._routine(a, *others, **params))
        except np.linalg.LinAlgError:
            if not lenient:
                raise refusal(self.failure or _UNCONVERGED, thread.place) from None
        if a.ndim == 2:
            return [np.full(y.shape, nan_of(y.dtype)) for y in self._infer(*map(type_of, (a, *others)), **params)]
        each = [self._compute(*operands, lenient=True, **params) for operands in zip(a, *others, strict=True)]
        return list(map(np.stack, zip(*each, strict=True)))


class _Spectrum(OnMatrices):
    """Has the parameter `vectors`. The derivative needs them anyway, so under one the values come with them.

    `tangent` gets the results for `vectors=wanted`, among which the values have the place `at`.
    """

    def __init__(self, name: str, routine: Rule, shapes: Rule, tangent: Rule, wanted: bool | str, at: int) -> None:
        super().__init__(name, routine, shapes, tangent, _UNCONVERGED)
        self._wanted, self._at = wanted, at

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        out = self(*args, **{**params, "vectors": params["vectors"] or self._wanted})
        return out if params["vectors"] else [out[self._at]], self._tangent(out, args, tangents, **params)


class Solve(OnMatrices):
    """`(a, b, transposed)`: the matrix that `a`, or its transpose, takes to `b`."""

    linear_in = (1,)

    def __init__(self, name: str, routine: Rule) -> None:
        super().__init__(name, routine, NotImplemented, self._forward, SINGULAR)

    def _infer(self, a: Type, *others: Type, **params: Any) -> list[Type]:
        return [others[-1]]

    def _lanes(self, args: Sequence[Value], batched: Sequence[bool], **params: Any) -> Any:
        if any(batched[:-1]):
            return super()._lanes(args, batched, **params)
        b = move_axis(args[-1], 0, args[-1].ndim - 1)  # the lanes become columns, so they share the factorisation
        (x,) = self(*args[:-1], reshape_to(b, (*b.shape[:-2], math.prod(b.shape[-2:]))), **params)
        return [move_axis(reshape_to(x, b.shape), b.ndim - 1, 0)]

    def _part_read(self, a: Value) -> Value:
        return where(mask(less_equal, a), a, 0) if self is solve_lower else a

    def _forward(self, out: list[Value], args: Sequence[Value], tangents: Sequence[Value], **params: Any) -> Any:
        da, db = tangents
        if da is not None:
            da = self._part_read(da)
            change = -product(flipped(da) if params["transposed"] else da, out[0])
            db = change if db is None else ops.add_terms(db, change)
        return self(args[0], db, **params)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        a, transposed = args[0], params["transposed"]
        (x,) = self(*args, **params)

        def pullback(cts: Sequence[Value]) -> list[Value]:
            (y,) = self(a, cts[0], **params | {"transposed": not transposed})
            left, right = (x, y) if transposed else (y, x)
            return [self._part_read(product(-left, flipped(right))) if active[0] else None, y]

        return [x], pullback


class _GeneralSolve(Solve):
    def expand(self, a: Value, b: Value, **params: Any) -> Any:
        return lu_solve(*lu(a), b, **params)


def _substitute(a: Value, b: Value, transposed: bool) -> list[Value]:
    if a.shape[-1] <= 16:  # NumPy loops over a batch quickly and wakes no threads, and an upper triangle never pivots
        if transposed:
            return [np.linalg.solve(np.tril(a).mT, b)]
        return [np.linalg.solve(np.tril(a)[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]]
    from scipy.linalg import solve_triangular

    return [each_matrix(lambda a, b: solve_triangular(a, b, int(transposed), lower=True, check_finite=False), b, a, b)]


solve: Solve = _GeneralSolve("solve", lambda a, b, transposed: [np.linalg.solve(a.mT if transposed else a, b)])
solve_lower: Solve = Solve("solve_lower", _substitute)


class _Lu(OnMatrices):
    def _infer(self, a: Type, *others: Type, **params: Any) -> list[Type]:
        return [a, Type(a.shape[:-1], PIVOT)]


def _factor(a: Value) -> list[Value]:
    from scipy.linalg import get_lapack_funcs

    getrf = get_lapack_funcs("getrf", (a,))
    return [
        each_matrix(lambda a: getrf(a)[0].T, a, a),
        each_matrix(lambda a: getrf(a)[1] + 1, Type(a.shape[:-1], PIVOT), a),
    ]


def _solve_factored(factors: Value, pivots: Value, b: Value, transposed: bool) -> list[Value]:
    from scipy.linalg import lu_solve

    if not np.diagonal(factors, 0, -2, -1).all():
        raise np.linalg.LinAlgError
    return [
        each_matrix(
            lambda f, p, b: lu_solve((f.T, p - 1), b, int(transposed), check_finite=False), b, factors, pivots, b
        )
    ]


# Only compiled programs hold these two, once every derivative has been taken. The factors are as LAPACK leaves
# them: column by column, with pivots counted from 1.
lu = _Lu("lu", _factor, NotImplemented, NotImplemented)
lu_solve = Solve("lu_solve", _solve_factored)
lu.transformable = lu_solve.transformable = False


def inverse(a: Value, **how: Any) -> Value:
    return solve(a, identity_like(a), transposed=False, **how)[0]


class Determinant(OnMatrices):
    def expand(self, a: Value) -> list[Value]:
        factors, pivots = lu(a)
        exchanged = ops.not_equal(pivots, cast(ops.add(iota(count=a.shape[-1]), 1), PIVOT))
        terms, axes = _diagonal(factors), (a.ndim - 2,)
        sign = reduce_prod(phase(where(exchanged, -terms, terms)), axes=axes) + 0.0
        sizes = magnitude(terms)
        logarithm = reduce_sum(ops.log(sizes), axes=axes)
        if self is slogdet:
            return [sign, logarithm]
        # The plain product is the more accurate, unless it left the range of the dtype on its way.
        plain, limits = reduce_prod(sizes, axes=axes), np.finfo(a.dtype)
        reach = reduce_sum(ops.absolute(ops.log(sizes)), axes=axes)
        return [sign * cast(where(less(reach, -math.log(limits.tiny)), plain, exp(logarithm)), a.dtype)]


def _log_det_tangent(out: list[Value], args: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
    singular = as_matrix(equal(out[0], 0))
    partial = flipped(inverse(where(singular, identity_like(args[0]), args[0])))
    moving = as_matrix(inner(args[0], probe(args[0])))  # which makes the derivatives of the NaN NaN too
    change = inner(tangents[0], where(singular, moving * math.nan, partial))
    return [scale(_imaginary(change), out[0]) if is_complex(change.dtype) else None, real_part(change)]


slogdet: OnMatrices = Determinant("slogdet", np.linalg.slogdet, lambda m, n: [(), _Real()], _log_det_tangent)


def symmetric(a: Value) -> Value:
    """The symmetric or Hermitian matrix with the lower triangle of `a`."""
    a = where(mask(equal, a), cast(real_part(a), a.dtype), a) if is_complex(a.dtype) else a
    return where(mask(less_equal, a), a, adjoint(a))


def _cholesky_tangent(out: list[Value], args: Sequence[Value], tangents: Sequence[Value], **how: Any) -> list[Value]:
    (half,) = solve_lower(out[0], symmetric(tangents[0]), transposed=False, **how)
    (whole,) = solve_lower(out[0], adjoint(half), transposed=False, **how)
    return [product(out[0], where(mask(less, whole), whole, where(mask(equal, whole), 0.5 * whole, 0)))]


cholesky = OnMatrices(
    "cholesky", lambda a: [np.linalg.cholesky(a)], lambda m, n: [(n, n)], _cholesky_tangent, _INDEFINITE
)

# Vectors have no derivative where their values tie. `eigh` and `svd` therefore give the vectors twice: first for
# users, with an infinite partial at a tie, and then held still there. The rule for the values reads the second,
# which keeps higher derivatives of their sum finite.
_AT_A_TIE = (math.inf, 0)


def _over(gaps: Value, values: Value, at_tie: float) -> Value:
    """The reciprocals of the gaps between pairs of values, with zeros on the diagonal."""
    if gaps.shape[-1] == 0:
        return gaps
    noise = reduced_along(reduce_max, magnitude(as_row(values)), -1) * (4 * float(np.finfo(gaps.dtype).eps))
    return where(mask(equal, gaps), 0, where(less_equal(magnitude(gaps), noise), at_tie, 1 / gaps))


def _eigh(a: Value, vectors: bool) -> list[Value]:
    if not vectors:
        return [np.linalg.eigvalsh(a)]
    w, v = np.linalg.eigh(a)
    return [w, v, v]


def _eigh_tangent(
    out: list[Value], args: Sequence[Value], tangents: Sequence[Value], vectors: bool, **how: Any
) -> list[Value]:
    w, *bases = out
    moved = product(symmetric(tangents[0]), bases[1])
    dw = real_part(reduce_sum(scale(moved, conjugated(bases[1])), axes=(moved.ndim - 2,)))
    if not vectors:
        return [dw]
    rotated, gaps = product(adjoint(bases[1]), moved), cast(as_row(w) - as_column(w), moved.dtype)
    return [dw, *(product(v, scale(rotated, _over(gaps, w, tie))) for v, tie in zip(bases, _AT_A_TIE, strict=True))]


eigh: OnMatrices = _Spectrum(
    "eigh", _eigh, lambda m, n, vectors: [_Real([n]), *[(n, n)] * 2 * vectors], _eigh_tangent, wanted=True, at=0
)


def _eig_tangent(
    out: list[Value], args: Sequence[Value], tangents: Sequence[Value], vectors: bool, **how: Any
) -> list[Value]:
    w, v = out if vectors else eig(*args, vectors=True, **how)
    (rotated,) = solve(v, product(tangents[0], v), transposed=False, **how)
    if not vectors:
        return [_diagonal(rotated)]
    dv = product(v, scale(rotated, _over(as_row(w) - as_column(w), w, math.inf)))
    return [
        _diagonal(rotated),
        dv - v * reduced_along(reduce_sum, scale(dv, conjugated(v)), -2),
    ]  # their length stays 1


eig: OnMatrices = OnMatrices(  # of complex matrices
    "eig",
    lambda a, vectors: np.linalg.eig(a) if vectors else [np.linalg.eigvals(a)],
    lambda m, n, vectors: [(n,), (n, n)][: 1 + vectors],
    _eig_tangent,
    _UNCONVERGED,
)


def _completed(q: Value, leading: Value, tangent: Value) -> Value:
    """`tangent`, extended to all the columns of `q`. The rest turn only to stay orthogonal to the `leading` tangent."""
    k, n = tangent.shape[-1], q.shape[-1]
    if k == n:
        return tangent
    rest = -product(columns_of(q, 0, k), product(adjoint(leading), columns_of(q, k, n)))
    return concatenate(tangent, rest, axis=q.ndim - 1)


def _svd(a: Value, vectors: str | None) -> list[Value]:
    if not vectors:
        return [np.linalg.svd(a, compute_uv=False)]
    u, s, vt = np.linalg.svd(a, full_matrices=vectors == "complete")
    return [u, s, vt, u, vt]


def _svd_shapes(m: int, n: int, vectors: str | None) -> list[Shape]:
    k = min(m, n)
    u, vt = ((m, m), (n, n)) if vectors == "complete" else ((m, k), (k, n))
    return [u, _Real([k]), vt, u, vt] if vectors else [_Real([k])]


def _svd_tangent(
    out: list[Value], args: Sequence[Value], tangents: Sequence[Value], vectors: str | None, **how: Any
) -> Any:
    shown_u, s, shown_vt, all_u, all_vt = out
    (da,), k = tangents, s.shape[-1]
    u, v = columns_of(all_u, 0, k), columns_of(adjoint(all_vt), 0, k)
    moved = product(da, v)
    ds = where(equal(s, 0), 0, real_part(reduce_sum(scale(moved, conjugated(u)), axes=(da.ndim - 2,))))  # as for `abs`
    if not vectors:
        return [ds]
    p, s = product(adjoint(u), moved), cast(s, da.dtype)

    def side(basis: Value, turn: Value, image: Value, within: Value, at_tie: float) -> Value:
        tangent = product(columns_of(basis, 0, k), turn)
        if basis.shape[-2] == k:
            return tangent
        leaving = image - product(columns_of(basis, 0, k), within)
        return tangent + scale(leaving, as_row(where(equal(s, 0), at_tie, 1 / s)))

    def both(left: Value, right: Value, at_tie: float) -> tuple[Value, Value]:
        together = 0.5 * scale(p + adjoint(p), _over(as_row(s) - as_column(s), s, at_tie))
        apart = 0.5 * scale(p - adjoint(p), _over(as_row(s) + as_column(s), s, at_tie))
        if is_complex(p.dtype):  # the two sides share the change in the phase of each pair
            apart = where(mask(equal, p), scale(_imaginary(p), as_row(where(equal(s, 0), 0, 0.5 / s))), apart)
        du = side(left, together + apart, moved, p, at_tie)
        return du, side(adjoint(right), together - apart, product(adjoint(da), u), adjoint(p), at_tie)

    (du, dv), (still_u, still_v) = map(both, (shown_u, all_u), (shown_vt, all_vt), _AT_A_TIE)
    dus = [_completed(all_u, still_u, d) for d in (du, still_u)]
    dvts = [adjoint(_completed(adjoint(all_vt), still_v, d)) for d in (dv, still_v)]
    return [dus[0], ds, dvts[0], dus[1], dvts[1]]


svd: OnMatrices = _Spectrum("svd", _svd, _svd_shapes, _svd_tangent, wanted="reduced", at=1)


def _qr_shapes(m: int, n: int, mode: str) -> list[Shape]:
    k = m if mode == "complete" else min(m, n)
    return [(m, k), (k, n)]


def _qr_tangent(
    out: list[Value], args: Sequence[Value], tangents: Sequence[Value], mode: str, **how: Any
) -> list[Value]:
    (da,), k = tangents, min(args[0].shape[-2:])
    q, r = columns_of(out[0], 0, k), rows_of(out[1], 0, k)
    divided = flipped(
        solve_lower(flipped(columns_of(r, 0, k)), flipped(columns_of(da, 0, k)), transposed=False, **how)[0]
    )
    within = product(adjoint(q), divided)
    below = where(mask(less, within), within, 0)
    turn = below - adjoint(below)
    if is_complex(da.dtype):  # the diagonal of `r` stays real
        turn = where(mask(equal, turn), _imaginary(within), turn)
    dq = product(q, turn - within) + divided
    dr = where(mask(less, r), 0, product(adjoint(q), da) - product(turn, r))
    return [_completed(out[0], dq, dq), embed(dr, window=((0, 1),) * da.ndim, shape=out[1].shape)]


qr = OnMatrices("qr", np.linalg.qr, _qr_shapes, _qr_tangent)
