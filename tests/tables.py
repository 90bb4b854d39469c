"""Checks for tables of expressions, each of which is evaluated with pullback and with a reference as `xp`."""

import dataclasses
import warnings

import numpy as np
import pytest

import pullback as pb

TOLERANCES = {"float16": 4e-3, "float32": 2e-6, "float64": 1e-13}


def assert_same(got, expected, label="", slack=1):
    if isinstance(expected, tuple | list):
        assert type(got) is type(expected), label
        for ours, theirs in zip(got, expected, strict=True):
            assert_same(ours, theirs, label, slack)
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), label
    if np.array_equal(got, expected, equal_nan=True):
        return
    assert expected.dtype.kind == "f", f"{label}: {got} is not {expected}"
    tolerance = slack * TOLERANCES[expected.dtype.name]
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=label)


def leaves(results):
    return [x for item in results for x in (leaves(item) if isinstance(item, tuple | list) else [item])]


@dataclasses.dataclass
class Table:
    """A row names some of the `inputs`, and may use the `helpers`. `slack` widens the tolerance for rounding."""

    inputs: dict
    reference: object = np
    helpers: dict = dataclasses.field(default_factory=dict)
    slack: float = 1

    def parse(self, row):
        """The row as a function from `xp` and the inputs that it names to a flat list, and those inputs."""
        names = [name for name in compile(row, "row", "eval").co_names if name in self.inputs]
        function = eval(compile(f"lambda xp, {', '.join(names)}: [{row}]", "row", "eval"), {"np": np, **self.helpers})

        def evaluate(xp, *args):
            if xp is pb:
                return leaves(function(pb, *map(pb.asarray, args)))
            with warnings.catch_warnings(action="ignore"):
                return leaves(function(self.reference, *args))

        return evaluate, [self.inputs[name] for name in names]

    def differentiable(self, rows):
        return [row for row in rows if any(x.dtype == float for x in self.parse(row)[1])]

    def check_values(self, row, compiled=True):
        function, args = self.parse(row)
        assert_same(function(pb, *args), function(np, *args), "eager", self.slack)
        if compiled:
            assert_same(pb.jit(lambda *xs: function(pb, *xs))(*args), function(np, *args), "compiled", self.slack)

    def check_vmap(self, row, second_lane):
        """With every input batched, with only the first, and with only the last."""
        function, args = self.parse(row)
        for batched in {range(len(args)), range(len(args))[:1], range(len(args))[-1:]} if args else ():
            other = [second_lane(x) if n in batched else x for n, x in enumerate(args)]
            stacks = [
                np.stack(pair) if n in batched else pair[0] for n, pair in enumerate(zip(args, other, strict=True))
            ]
            mapped = pb.vmap(
                lambda *xs: function(pb, *xs), tuple(0 if n in batched else None for n in range(len(args)))
            )
            expected = [np.stack(pair) for pair in zip(function(np, *args), function(np, *other), strict=True)]
            assert_same(mapped(*stacks), expected, f"batched: {batched}", self.slack)

    def check_derivatives(self, row, compiled=True):
        """Along a random line, to second order in every pairing of the modes, against differences of the reference."""
        function, args = self.parse(row)
        rng = np.random.default_rng(1)
        directions = [rng.standard_normal(x.shape) * (x != 0) if x.dtype == float else None for x in args]

        def total(xp, step):
            moved = [x if d is None else x + step * d for x, d in zip(args, directions, strict=True)]
            results = [
                xp.ravel(xp.where(xp.isfinite(y), y, 0))
                for y in function(xp, *moved)
                if getattr(y, "dtype", None) == np.float64
            ]
            return sum((y * np.cos(np.arange(y.size)) + 0.1 * y * y).sum() for y in results) + 0 * step

        h = 2e-4
        samples = np.array([total(np, np.float64(k * h)) for k in range(-2, 3)])
        first = pytest.approx(samples @ [1, -8, 0, 8, -1] / (12 * h), rel=1e-7, abs=1e-7)
        second = pytest.approx(
            samples @ [-1, 16, -30, 16, -1] / (12 * h * h), rel=1e-5, abs=1e-6 * (1 + abs(samples[2]))
        )
        forward = lambda f: lambda step: pb.jvp(f, step, 1.0)[1]
        for inner in (pb.grad, forward):
            slope = inner(lambda step: total(pb, step))
            for both in (pb.value_and_grad(slope), lambda step: pb.jvp(slope, step, 1.0)):  # noqa: B023
                assert [x.item() for x in both(np.float64(0))] == [first, second]
        if compiled:
            both = pb.jit(pb.value_and_grad(pb.grad(lambda step: total(pb, step))))
            assert [x.item() for x in both(np.float64(0))] == [first, second]
