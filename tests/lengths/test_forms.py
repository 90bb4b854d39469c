"""Each form, with lengths that are known only at run time, against NumPy's result for the same source."""

import re
import types

import numpy as np
import pytest
import scipy.special

import pullback as pb

RANDOM = np.random.default_rng(0)
X, A = RANDOM.standard_normal(7), RANDOM.standard_normal((7, 7))
WHERE = np.array([3, 0, 3, -1, 5, 1, 1])
BOUNDS = [(2, 5), (0, 0), (1, 7), (5, 2), (-3, 9), (-9, -1), (3, 4), (7, 1), (1, 1)]
OURS = types.SimpleNamespace(logsumexp=pb.logsumexp, softmax=pb.special.softmax, minimum=pb.minimum)
THEIRS = types.SimpleNamespace(logsumexp=scipy.special.logsumexp, softmax=scipy.special.softmax, minimum=np.minimum)

# The forms of one group are compiled together. Each gives `r`, or else ends with an assignment to `x` or `a`.
GROUPS = {
    "slices": [
        "x[i:j]", "x[:j]", "x[i:]", "x[i:j:2]", "x[j:i:-1]", "x[::j * j + 1]", "x[i::2 * j - 5]", "x[i:i + 3]",
        "x[:j][::-1]", "x[i:][1:j]", "x[j::-2]", "a[i:j, 1]", "a[i:, :j]", "a[None, 2, ..., i:j]", "a[i:j].T",
        "np.flip(a[:i, :j], 1)",
    ],
    "gathers": [
        "x[w[i:j]]", "a[w[i:j], 2:4]", "a[:j, w[i:]]", "a[w[:j], w[:j]]", "np.append(x[:j], 1.0)[-1]",
        "a[i:][:, w[:2]]", "np.take(x, w[i:j])", "a[:i, :j].ravel()", "np.concatenate([x[:i], x[j:], x[:2]])",
        "np.diff(x[i:j])",
        "np.take(a[i % 7:], w, 0, mode='wrap')", "np.stack([x[:j], a[0, :j]], 1)", "np.sort(a[i:, :j], 0)",
        "np.argsort(x[i:j])", "np.roll(a[i:, :j], 2)", "np.take_along_axis(a[:j], np.argsort(a[:j], 0), 0)",
        "np.diagonal(a[i:, :j], 1)", "np.diag(x[i:j], -1)", "np.tril(a[i:, :j], 1)", "np.triu(x[:j])",
        "a[i:, :4].reshape(2, -1)", "a[i % 7:, :j % 7 + 1].reshape(j % 7 + 1, -1)", "np.add.outer(x[:i], x[j:])",
        "np.interp(x[i:j], np.arange(3.0), x[:3])",
        "np.interp(np.array([-1, 0.4, 1.3, 9]), np.cumsum(x * x)[i % 7:], x[i % 7:])",
    ],
    "repeats": [
        "np.repeat(a[i:, :j], 2)", "np.repeat(a, j % 3, 1)", "np.repeat(x, w % (i % 3 + 1))",
        "np.repeat(x[i:], w[i:] % 3)[:20]", "np.tile(a[i:, :j], 2)", "np.tile(x[i:j], (2, j % 3))",
        "np.kron(x[i:], x[:j])", "np.kron(a[i:j], x[:2])", "np.meshgrid(x[i:], x[:j])[1]",
        "np.column_stack([x[i:], a[i:]])", "pb.array([x[i:], a[0, i:]])", "pb.tri(i % 4, 3, -1, 'float64')",
    ],
    "padding": [
        "np.pad(x[i:j], (0, 7 - x[i:j].size))", "np.pad(x[i % 7:], (9, 4), 'reflect')",
        "np.pad(a[i:, :j], ((1, 2), (0, 3)), constant_values=((1, 2), (3, 4)))", "np.pad(x, j % 3, 'edge')",
        "np.pad(x[i % 7:], (9, 4), 'symmetric')", "np.pad(a[:j, i % 7:], ((0, 0), (9, 4)), 'wrap')",
    ],
    "samples": [
        "np.convolve(x[i % 7:], a[0, :3])", "np.convolve(x[i % 7:], a[0, j % 7:], 'same')",
        "np.correlate(x[i % 7:], a[0, j % 7:], 'same')", "np.correlate(x[i % 7:], a[0, j % 7:])",
        "np.linspace(x[0], 2, j % 5)", "np.linspace(x, a[0, 0], i % 4, False, axis=1)",
        "np.percentile(a[i % 7:], np.array([0, 30, 100]), 0, keepdims=True)", "np.quantile(x[i % 7:], 0.3)",
        "np.quantile(a[:, i % 7:], 0.4, 1, method='nearest')", "np.corrcoef(x[i % 5:], a[0, i % 5:])",
        "np.searchsorted(np.sort(x[i:j]), x, 'right')", "np.isin(w[:j], w[i:j])",
    ],
    "elementwise": [
        "np.sin(x[i:j]) * a[0, i:j] + 1", "np.where(x[:j] > 0, x[:j] ** 2, -1)", "a[i:, :j] * x[:j] - x[i:, None]",
        "np.clip(x[i:], -0.5, 0.5).astype('float64')", "abs(x[i:j])", "np.sqrt(1 + x[:j] * x[:j])",
        "x[:j] * x[i:][:1].sum()",
        "np.angle(x[i:j] + 1j)", "np.diff(np.sin(np.diff(x[i:], 2)), 2)",
    ],
    "reductions": [
        "x[i:j].sum()", "x[i:j].prod()", "np.sum(a[i:, :j], 0)", "a[i:, :j].sum(1, keepdims=True)", "a[i:j].sum(0)",
        "a[i:j].sum(1)", "a[:i, :j].sum()", "(x[i:j] > 0).any()", "np.all(a[i:j] > -1, 0)",
        "np.count_nonzero(x[i:j] > 0)", "np.cumsum(x[i:j])", "np.cumsum(x[i:j])[::-1]", "a[i:, :j].cumsum(1)",
        "a[i:j].cumprod(0)", "x[i:j].size",
        "a[:, i:j].sum(0)", "np.cumsum(x[i % 7:])[-1]", "s.softmax(a[i % 7:], 0)",
    ],
    "statistics": [
        "x[:j % 7 + 1].mean()", "a[i % 5:].var(0, ddof=1)", "x[i % 5:].std()", "x[i % 7:].max()",
        "a[:j, i % 7:].min(1)", "x[i % 7:].argmax()", "a[i % 7:, :j % 7 + 1].argmin()", "np.linalg.norm(x[i:j])",
        "np.linalg.norm(a[i:, :j], 1, 0)", "s.logsumexp(a[i % 7:], 0)",
        "np.median(x[i % 7:])", "np.median(a[i % 7:, :j], 0, keepdims=True)", "np.trace(a[i:, :j])",
        "np.average(a[i % 7:], 0, x[i % 7:] ** 2)", "np.bincount(w[i % 7:] % 7, x[i % 7:], 7)",
        "a[i:, :j % 7 + 1] - a[i:, :j % 7 + 1].mean(1, keepdims=True)",
    ],
    "products": [
        "a[1, :j] @ a[:j, 2]", "a[i:, :j] @ x[:j]", "x[i:] @ a[i:, :j]", "a[i:j] @ x", "a[i:j].T @ a[i:j]",
        "a[:i, :j] @ a[:j, i:]", "np.dot(x[i:], x[i:])", "np.outer(x[:i], x[j:])", "np.vdot(a[:i, :j], a[:i, :j])",
        "a[:j, :j] @ (a[:j, :j] @ x[:j])",
        "x @ a[:, i:j]", "np.einsum('ij,jj,j->i', a[i:, :j], a[:j, :j], x[:j])",
        "np.tensordot(a[:i, :j], a[:j, :i], ([0, 1], [1, 0]))", "np.vecdot(a[i:], x[i:], axis=0)",
    ],
    "writes": [
        "x[i:j] = 2.0", "x[:j] += 0.5 * x[:j][::-1]", "x[i:j] *= a[0, i:j]",
        "a[i:, j:] -= np.outer(a[i:, 0], a[0, j:])", "a[2, i:] /= a[2, 2]", "a[:j, :j] = a[:j, :j].T",
        "x[w[i:j]] += a[1, i:j]", "a[i:j] = x", "x[i:j:2] = x[i:j:2][::-1]", "np.add.at(x, w[i:j], a[0, i:j])",
        "x[:j] = a[:j, :j] @ x[:j]", "x[1:j % 7 + 1] = x[:j % 7]",
    ],
    "masks": [
        "x[x > i / 4]", "a[a > j / 4]", "a[x > i / 4]", "a[:, x < j / 4]", "x[i:j][x[i:j] > 0]",
        "np.nonzero(a > i / 4)[1]", "np.flatnonzero(x[i:] > 0)", "np.where(w > j)[0]", "np.argwhere(a[i:] > 1)",
        "x[w > i] = a[0][w > i]", "x[w > i] *= 2", "r = x[i:j] * 1; r[r > 0] = 0",
        "a[x > i / 4].sum(0)", "a[a > j / 9].sum()",
    ],
    "unique": [
        "np.unique(w % (j * j + 1))", "np.unique(w[i:j], return_counts=True)[1]", "np.unique(x[w[i:]])",
        "np.unique(w * i, return_inverse=True)[1]", "np.unique(w[:j], True, True)[2]", "np.unique(a[w] * i, axis=0)",
        "np.unique(a[i:, :j].round(), return_inverse=True)[1]", "np.unique(w[w > i], True)[1]",
        "np.unique(np.where(x > 0, np.nan, 1)[i:], return_counts=True)[1]",
    ],
    "creation": [
        "pb.arange(i % 9)", "pb.arange(i % 5, j % 9, 2)", "pb.arange(j % 9, 0, -1) @ pb.ones(j % 9)",
        "pb.arange(abs(j)).sum()", "pb.full((i % 4, 2), x[0])", "np.zeros_like(x[i:j])", "np.ones_like(a[i:, :j])",
        "pb.arange(0.0, j / 2, 0.75).sum()", "pb.eye(i % 4, j % 5, 1, 'float64')",
        "r = pb.zeros(s.minimum(abs(j), 6) + 1); r[0] = x[1]; r[1:] += x[:r.size - 1]",
    ],
}  # fmt: skip


def source(form):
    if form.startswith("r = "):
        return form
    is_write = ".at(" in form or re.search(r" [-+*/]?= ", form)
    return f"{form}; r = a * 0.5 + x" if is_write else f"r = {form}"


def function(forms, library, special):
    sources = [compile(source(form), form, "exec") for form in forms]

    def f(x, a, i, j):
        results = []
        for code in sources:
            names = {"np": np, "pb": library, "s": special, "w": library.asarray(WHERE), "i": i, "j": j}
            exec(code, names := names | {"x": x.copy(), "a": a.copy()})
            results.append(names["r"])
        return results

    return f


def scalar(f):
    """Weighs each element by its position, so that a wrong order shows."""

    def total(x, a, i, j):
        flat = [np.ravel(r) for r in f(x, a, i, j)]
        return sum(np.sum(np.sin(r + 0.3 * (pb if isinstance(r, pb.Array) else np).arange(r.size))) for r in flat)

    return total


@pytest.mark.parametrize("group", GROUPS)
def test_values(group):
    compiled, expected = pb.jit(function(GROUPS[group], pb, OURS)), function(GROUPS[group], np, THEIRS)
    for i, j in BOUNDS:
        for form, got, wanted in zip(GROUPS[group], compiled(X, A, i, j), expected(X, A, i, j), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-12, 1e-12, err_msg=f"{form} for {i}, {j}", strict=True)


@pytest.mark.parametrize("group", GROUPS)
def test_gradients_in_lanes(group):
    """No form has rules of its own, and these are slow to compile, so a sample serves."""
    forms = GROUPS[group][1::6]
    ours, theirs = scalar(function(forms, pb, OURS)), scalar(function(forms, np, THEIRS))
    dx, da = 1e-6 * np.cos(X * 9), 1e-6 * np.cos(A * 9)
    values, (gx, ga) = pb.jit(pb.vmap(pb.value_and_grad(ours, (0, 1)), (None, None, 0, 0)))(X, A, *np.array(BOUNDS).T)
    np.testing.assert_allclose(values, [theirs(X, A, i, j) for i, j in BOUNDS], 1e-10)
    differences = [(theirs(X + dx, A + da, i, j) - theirs(X - dx, A - da, i, j)) / 2 for i, j in BOUNDS]
    np.testing.assert_allclose(gx @ dx + (ga * da).sum((1, 2)), differences, 1e-5, 1e-12)
