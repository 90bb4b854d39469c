"""Every error names its cause, the user's line and a remedy."""

import re

import numpy as np
import pytest

import pullback as pb

X, X32 = np.ones(3), np.ones(3, np.float32)
OUTSIDE = pb.zeros(3)


def escaped(transform):
    kept = []
    transform(lambda x: kept.append(x * pb.ones((999, 3))) or x.sum())(X)
    return kept[0]


def write_outside(*args):
    OUTSIDE[0] = 1.0


def with_jvp(rule, f=pb.sin, **options):
    f = pb.custom_jvp(f, **options)
    f.defjvp(rule)
    return f


def with_vjp(fwd=lambda x: (x, None), bwd=lambda _, ct: (ct,)):
    f = pb.custom_vjp(lambda x: x)
    f.defvjp(fwd, bwd)
    return f


# fmt: off
MISTAKES = [
    (lambda x: x + pb.ones(4), ValueError, "(3,) and (4,)", "reshape"),
    (lambda x: x @ pb.ones((4, 2)), ValueError, "(3,) and (4, 2)", "transpose"),
    (lambda x: pb.grad(lambda x: x * 2)(x), TypeError, "float scalar, but returns float64[3]", "jacrev"),
    (lambda x: pb.grad(lambda x: (x[0], x))(x), TypeError, "returns (*, *)", "has_aux"),
    (lambda x: pb.grad(lambda x: x.argmax())(x), TypeError, "returns int64[]", "Reduce"),
    (lambda x: pb.grad(lambda x: None)(x), TypeError, "returns None", "End it with a `return`"),
    (lambda x: pb.grad(lambda x: x[0], has_aux=True)(x), TypeError, "must return a pair", "(result, aux)"),
    (lambda x: pb.grad(pb.sin)(2), TypeError, "args[0] is int64[]", "2.0 instead of 2"),
    (lambda x: pb.grad(pb.sum)({"mask": x > 0}), TypeError, 'args[0]["mask"] is bool[3]', "leave it out"),
    (lambda x: pb.grad(pb.sum, 1)(x), TypeError, "argnums=1", "by position"),
    (lambda x: pb.grad(pb.sum)([x, "a"]), TypeError, "args[0][1] is a str", ""),
    (lambda x: pb.hessian(pb.sin)(2), TypeError, "args[0] is int64[]", "2.0 instead of 2"),
    (lambda x: pb.jacrev(pb.argmax)(x), TypeError, "result is int64[]", "floats"),
    (lambda x: pb.jvp(pb.sin, x, x[:2]), ValueError, "(3,), but its tangent has (2,)", "must be equal"),
    (lambda x: pb.jvp(pb.add, (x, x), x), TypeError, "tangent is nested as (*,)", "one array for each"),
    (lambda x: pb.vjp(pb.sin, x)[1](1.0), ValueError, "its cotangent has ()", "must be equal"),
    (lambda x: pb.grad(lambda x: float(x[0]))(x), TypeError, "float()", "pb."),
    (lambda x: pb.jit(lambda x: x if x[0] else -x)(x), TypeError, "`if`", "pb.cond"),
    (lambda x: pb.vmap(lambda x: x or -x)(x), TypeError, "from lane to lane", "pb.cond"),
    (lambda x: pb.fori_loop(0, 2, lambda i, y: y if i else -y, x), TypeError, "inside fori_loop", "pb.cond"),
    (lambda x: escaped(pb.grad) + x, RuntimeError, "escaped from grad (test_errors.py", "Return the value"),
    (lambda x: escaped(pb.vmap) + x, RuntimeError, "escaped from vmap (test_errors.py", "Return the value"),
    (lambda x: pb.jit(pb.sin)(escaped(pb.jit)), RuntimeError, "escaped from jit", "Return the value"),
    (lambda x: escaped(lambda f: lambda x: pb.cond(True, f, f, x)) + 1, RuntimeError, "escaped from cond", "Return"),
    (lambda x: pb.while_loop(lambda s: True, lambda s: {"y": s["y"] * x}, {"y": X32}),
     TypeError, 'state["y"] from float32[3] to float64[3]', ".astype(pb.float32), or start from float64"),
    (lambda x: pb.fori_loop(0, 2, lambda i, y: y + x, 0.0), TypeError, "from float64[] to float64[3]", "zeros((3,))"),
    (lambda x: pb.fori_loop(0, 2, lambda i, y: 0.5, np.int32(1)), TypeError, "int32[] to float64[]", "cast it"),
    (lambda x: pb.fori_loop(0, 2, lambda i, s: [*s], (x,)), TypeError, "from (*,) to [*]", "same tuples"),
    (lambda x: pb.fori_loop(0, 2, lambda i, s: None, x), TypeError, "from * to None", "Return"),
    (lambda x: pb.fori_loop(0, 2, lambda i, y: y + np.int8(1), 300), OverflowError, "300", "wider"),
    (lambda x: pb.fori_loop(0, 2.0, lambda i, y: y, x), TypeError, "integer scalar", "int()"),
    (lambda x: pb.fori_loop(0, 2, write_outside, ()), RuntimeError, "writes to an array from outside", "loop's state"),
    (lambda x: pb.while_loop(lambda y: y < 1, pb.sin, x), TypeError, "is bool[3]", ".any()"),
    (lambda x: pb.while_loop(lambda y: None, pb.sin, x), TypeError, "condition", "Return"),
    (lambda x: pb.scan(lambda y, z: y, 0.0, x), TypeError, "must return a pair", "(state, None)"),
    (lambda x: pb.scan(lambda y, z: (y, z), 0, (x, x[1:])), ValueError, "xs[0] gives 3, xs[1] gives 2", "one length"),
    (lambda x: pb.scan(lambda y, z: (y, z), 0, None), ValueError, "neither xs nor length", "one length"),
    (lambda x: pb.scan(lambda y, z: (y, z), 0, None, 2.5), TypeError, "length", "int"),
    (lambda x: pb.scan(lambda y, z: (y, z), 0, [1, 2]), ValueError, "xs[0] is a scalar", "pb.asarray"),
    (lambda x: pb.scan(lambda y, z: (y, z), 0, x, checkpoints=0), ValueError, "checkpoints is 0", "at least 1"),
    (lambda x: pb.while_loop(pb.any, pb.sin, x, checkpoints=True), TypeError, "checkpoints is True", "at least 1"),
    (lambda x: pb.checkpoint(pb.sin, policy=min), TypeError, "no policies", "Wrap just the parts"),
    (lambda x: pb.grad(pb.checkpoint(lambda x: x if x > 0 else -x))(x[0]), TypeError, "inside checkpoint", "pb.cond"),
    (lambda x: pb.cond(x > 0, pb.sin, pb.cos, x), TypeError, "must be a scalar", "pb.where"),
    (lambda x: pb.cond(True, pb.sin, pb.sum, x), TypeError, "float64[3] in one branch and float64[]", "broadcast_to"),
    (lambda x: pb.cond(True, lambda: x, lambda: (x,)), TypeError, "return * and (*,)", "same tuples"),
    (lambda x: pb.cond(True, x, -x), TypeError, "function", "pb.where"),
    (lambda x: pb.cond(True, write_outside, write_outside), RuntimeError, "writes to an array", "operand"),
    (lambda x: pb.vmap(pb.add)(x, x[1:]), ValueError, "args[0] has 3, args[1] has 2", "one length"),
    (lambda x: pb.vmap(lambda x, y: x)(x, y=x[1:]), ValueError, 'args[0] has 3, kwargs["y"] has 2', "one length"),
    (lambda x: pb.vmap(pb.add)(x, 1.0), ValueError, "out of range for args[1]", "None"),
    (lambda x: pb.vmap(pb.add, (0,))(x, x), ValueError, "in_axes=(0,)", "one for each"),
    (lambda x: pb.vmap(pb.sin, "a")(x), TypeError, "in_axes", "integer"),
    (lambda x: pb.vmap(pb.sin, None)(x), ValueError, "no argument is mapped", "in_axes"),
    (lambda x: pb.vmap(pb.sin, 0, None)(x), ValueError, "differs by lane", "Give it an axis"),
    (lambda x: pb.vmap(write_outside)(x), RuntimeError, "writes to an array", "Return the new value"),
    (lambda x: x[x.argmax() + 5], IndexError, "index 5 is out of range", "pb.clip"),
    (lambda x: pb.fori_loop(0, 9, lambda i, y: y + x[i], 0.0), IndexError, "index 3 is out of range", "pb.clip"),
    (lambda x: pb.grad(lambda x: pb.fori_loop(0, 9, lambda i, y: y * x[i], 1.0))(x), IndexError, "index 3", "pb.clip"),
    (lambda x: pb.vmap(lambda i: pb.cond(i > 0, lambda: x[i], x.sum))(np.array([-9, 4])), IndexError, "index 4", "pb."),
    (lambda x: pb.custom_jvp(pb.sin)(x), TypeError, "has no rule", "defjvp"),
    (lambda x: pb.jvp(with_jvp(lambda p, t: t[0]), x, x), TypeError, "must return a pair", "(result, tangent)"),
    (lambda x: pb.jvp(with_jvp(lambda p, t: (p[0], 1.0)), x, x), ValueError, "its tangent has ()", "must be equal"),
    (lambda x: pb.jvp(pb.jit(with_jvp(lambda p, t: (p, t))), x, x), TypeError, "gives (float64[3],)", "own result"),
    (lambda x: pb.vjp(with_vjp(fwd=lambda x: x), x), TypeError, "must return a pair", "saved values"),
    (lambda x: pb.vjp(with_vjp(bwd=lambda _, ct: ct), x)[1](x), TypeError, "a tuple of 1", "(ct,)"),
    (lambda x: pb.vjp(with_vjp(bwd=lambda _, ct: (ct[1:],)), x)[1](x), ValueError, "has (2,)", "must be equal"),
    (lambda x: pb.jvp(with_vjp(bwd=lambda _, ct: (ct.numpy(),)), x, x), TypeError, "cannot transpose", "custom_jvp"),
    (lambda x: with_jvp(None, write_outside)(x), RuntimeError, "writes to an array", "Return the new value"),
    (lambda x: with_jvp(None, nondiff_argnums=1)(x), TypeError, "nondiff_argnums has 1", "positions"),
    (lambda x: pb.custom_jvp(pb.sin, 0.5), TypeError, "nondiff_argnums", "positions"),
]
# fmt: on


@pytest.mark.parametrize(("mistake", "kind", "cause", "remedy"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_message(mistake, kind, cause, remedy, run):
    with pytest.raises(kind) as caught:
        run(mistake, pb.asarray(X))
    place = rf" \(test_errors\.py, line {mistake.__code__.co_firstlineno}\)"
    if "writes" in cause or cause == "cannot transpose":  # the line is that of the write itself
        place = r" \(test_errors\.py, line \d+\)"
    assert re.search(rf"{re.escape(cause)}.*{place}\.\n?.*{re.escape(remedy)}", str(caught.value))
    assert OUTSIDE.tolist() == [0, 0, 0]
