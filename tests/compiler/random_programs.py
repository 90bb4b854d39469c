"""Writes a random, valid program as Python source, from a seed.

Each statement is run on example values as it is written, which gives the shapes and dtypes that later
ones build on. A statement stays valid whatever its operands hold, so a failing program can be cut down.

A form of statement is a method of `Writer`, or a line in one of the tables. To add one, list its method in
`Writer.block`, put any helper that it calls in `random_source.namespace`, and give it a pattern in
`test_random_programs.FORMS`.
"""

import hashlib
import itertools
import math
import random
import re

import numpy as np

import pullback as pb
from compiler.random_source import (
    ANYWHERE,
    CASES,
    FLOATS,
    INTEGERS,
    Function,
    Program,
    Statement,
    data,
    listed,
    names_in,
    namespace,
)
from pullback.primitives.elementwise import Elementwise

# Three axis lengths, each drawn from its own list, and the most elements that an array may have.
SIZES = {
    "tiny": ([[1, 2, 3], [2, 3, 4], [3, 5, 7]], 200),
    "empty": ([[0], [1, 3], [2, 17]], 1000),
    "tails": ([[1, 2, 3, 5], [8, 9, 16, 17, 37], [33, 64, 67, 130]], 20_000),
    "matrices": ([[4, 7, 19], [48, 70, 129], [100, 301, 530]], 170_000),
    "long": ([[1, 2, 3], [3, 4], [5000, 40_001, 131_075]], 450_000),
}
FLOAT_FORMULAS = [
    "{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {y} + {x}", "{x} / (1 + {y} * {y})", "-{x}", "{x} ** 2", "{x} ** 3",
    "{x} * 0.3", "{x} / 4", "1 - {x}", "{x} * 1 + 0", "abs({x})", "pb.maximum({x}, {y})", "pb.minimum({x}, 0.25)",
    "pb.sin({x})", "pb.cos({x}) * {y}", "pb.tanh({x})", "pb.exp(-{x} * {x})", "pb.log(1 + {x} * {x})",
    "pb.sqrt(1 + {x} * {x})", "pb.special.erf({x})", "(1 + {x} * {x}) ** pb.sin({y})", "pb.arctan({x})",
    "pb.where({x} > 0.1, pb.sqrt({x}), {y})", "pb.where({x} < {y}, {x}, 0.5)", "pb.floor({x} + 0.37)",
    "pb.stop_gradient({x}) * {y}", "{x} > {y}", "{x} <= 0.2",
]  # fmt: skip
INTEGER_FORMULAS = [
    "{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} // {y}", "{x} % {y}", "{x} // 3", "{x} % 4", "{x} & {y}", "{x} ^ {y}",
    "{x} << 2", "{x} >> ({y} % 3)", "~{x}", "abs({x})", "pb.maximum({x}, {y})", "{x} ** 2", "{x} == {y}", "{x} < {y}",
]  # fmt: skip
BOOLEAN_FORMULAS = ["{x} & {y}", "{x} | {y}", "{x} ^ {y}", "~{x}", "{x} == {y}"]
LINEAR_ALGEBRA = [
    "solve({a}, {b})", "solve_triangular({a}, {b}, lower=True)", "inv({a})", "det({a})", "slogdet({a})[1]",
    "cholesky({symmetric})", "eigvalsh({symmetric})", "eigh({symmetric})[1] ** 2", "svdvals({a})", "svd({a})[0] ** 2",
    "qr({a})[0] ** 2", "qr({a})[1] ** 2", "pinv({a})", "expm({a} / 4)", "matrix_power({a}, 3)", "norm({a}, axis=-1)",
]  # fmt: skip
LAYERS = [
    "relu({x} + 0.37)", "gelu({x})", "silu({x})", "sigmoid({x})", "softplus({x})", "softmax({x}, -1)",
    "log_softmax({x}, -1)", "layer_norm({x}, {n}, {row}, {row}, 0.01)", "rms_norm({x}, {n}, {row}, 0.01)",
    "batch_norm({x}, {channel}, 1 + {channel} ** 2, {channel}, training=False)", "cross_entropy({x}, {labels})",
    "scaled_dot_product_attention({x}, {y}, {y})", "scaled_dot_product_attention({x}, {x}, {y}, is_causal=True)",
    "mse_loss({x}, {y})", "softmax({x}, 0)",
]  # fmt: skip
DRAWS = [
    "pb.random.uniform({x}, {x} + 1)", "pb.random.normal({x}, 0.5)", "pb.random.exponential(1 + {x} * {x})",
    "pb.random.integers(0, 4, {shape})", "pb.random.gumbel({x})", "pb.nn.dropout({x}, 0.3, True)",
    "pb.random.permutation({x}.ravel())",
]  # fmt: skip
# Linear in `t`, whose type they keep. The factor `c`, the flag and the number of trips do not depend on it.
LINEAR_STEPS = [
    "t * {c}", "t / (2 + {c})", "pb.where({c} > 0, t, 0)", "cond({flag}, lambda s: s * {c}, lambda s: -s, t)",
    "fori_loop(0, 3, lambda i, s: (s * {c} + t) / 2, t)", "fori_loop(0, {trips}, lambda i, s: (s * {c} - t) / 2, t)",
]  # fmt: skip
LINEAR_STEPS_ON_ROWS = [  # these need a first axis, of length `n`
    "t[::-1]", "pb.roll(t, 1, 0) - t", "pb.cumsum(t, axis=0) / {n}", "t - t.mean(0)", "t[{rows}]",
    "added(t, {rows}, t / {n})",
]  # fmt: skip
# One trip of a long loop takes `x` nearer to a fixed point, so rounding does not build up. `w` is a table's entry.
TIME_STEPS = [
    "x * 0.5 + pb.sin(x * {w}) / 8", "x + 0.1 * ({w} - x)", "pb.tanh(x / 2 + {w})", "x * pb.cos({w}) * 0.9 + 0.1",
    "x * 0.5 + pb.sin(y.sum() + {w})", "(x + x[::-1]) / 4 + {w} * t.astype(x.dtype) / {trips}",
]  # fmt: skip
COMPANIONS = [  # the start and the next value of that loop's second carry, `y`: a total, a clock or a table
    ("pb.zeros((), '{dtype}')", "y + (x * x).mean() / {trips}"),
    ("pb.zeros((), '{dtype}')", "y + 0.1"),
    ("{table}", "added(y, {index}, pb.sin(x) / x.size)"),
    ("{table}", "assigned(y, {index}, pb.sin(x) / y.size)"),
]
COUNTED_LOOPS = [  # each calls `step` with the counter and the two carries
    "fori_loop(0, {trips}, lambda t, s: {step}(t, *s), ({x}, {y}))",
    "fori_loop(0, {trips}, lambda t, s: {step}(t, *s), ({x}, {y}))",
    "scan(lambda s, t: ({step}(t, *s), t), ({x}, {y}), pb.arange({trips}), reverse=True)[0]",
    "while_loop(lambda s: s[0] < {trips}, lambda s: (s[0] + 1, *{step}(*s)), (pb.zeros((), 'int64'), {x}, {y}))[1:]",
]
# Each solver is exact, so that its stand-in can be differentiated as it is.
SERVICES = [
    "custom_root(lambda y: 2 * y - pb.sin({x}), pb.zeros_like({x}), lambda f, y: y - f(y) / 2, lambda g, y: y / 2)",
    "custom_linear_solve(lambda y: (2 + pb.sin({x})) * y, pb.cos({x}), lambda f, b: b / f(pb.ones_like(b)))",
    "fixed_point(lambda y: (pb.sin({x}), y[0] * pb.cos({x})), (pb.zeros_like({x}), pb.zeros_like({x})))[1]",
    "errstate(linalg='nan')(pb.linalg.inv)(2 + pb.sin({x})[..., None, None])[..., 0, 0]",
    "pure_callback(np.cos, {x}, pb.stop_gradient({x}))",
    "debug_print('', {x}) or pb.sin({x})",
]
# Keys for an axis of length `n`, whose own length is known only at run time. None picks a position twice.
VARYING_KEYS = [
    "{i}:{j}", ":{j}", "{i}:", "{i}:{j}:2", "{j}:{i}:-1", "{i}:{i} + 2", "{mask}", "pb.nonzero({mask})[0]",
    "pb.unique({positions})", "pb.arange({j} % ({n} + 1))",
]  # fmt: skip
VARYING_FORMULAS = [  # each has a fixed shape. `a` and `b` are `x[key]` and `y[key]`
    "pb.sin({a}).sum({axis})", "({a} * {b}).sum() / {size}", "pb.vecdot({a}, {b}, axis={axis})",
    "pb.concatenate([{a}, {y}.sum({axis}, keepdims=True) / {n}], {axis}).max({axis})",
    "pb.tanh({a}.cumsum({axis})).sum({axis})", "{a}[{b} > 0].sum() / {size}",
    "(pb.zeros_like({a}) + {b} ** 2).sum({axis}) / {n}",
    "assigned({x}, {key}, {a} * {b})", "assigned({x}, {key}, pb.flip({a}, {axis}) - {b})", "assigned({x}, {key}, 0.5)",
    "added({x}, {key}, pb.cos({a}))", "assigned({y}, {key}, {a} - {a}.sum({axis}, keepdims=True) / {n})",
]  # fmt: skip
DERIVATIVES = {  # of the function F at X, in the direction V
    "value_and_grad": "{0}, {1} = value_and_grad(F)(X)",
    "taped": "{0}, {1} = taped(F)(X)",
    "jvp": "{0}, {1} = jvp(F, X, V)",
    "vjp": "{0}, = vjp(F, X)[1](V)",
    "linearize": "{0} = linearize(F, X)[1](V)",
    "hvp": "{0} = hvp(F, X, V)",
    "jacfwd": "{0} = jacfwd(F)(X)",
    "jacrev": "{0} = jacrev(F)(X)",
    "hessian": "{0} = hessian(F)(X)",
}


def filled(formula, needs, **known):
    """Of the functions in `needs`, only those that the formula names are called, since they may write statements."""
    return formula.format(**known, **{name: make() for name, make in needs.items() if f"{{{name}}}" in formula})


class Unfinished(Exception):
    """A statement failed while it was being written. The argument is a program that ends with it."""


class Writer:
    def __init__(self, seed, featured, varying, services):
        self.random, self.featured, self.is_varying = random.Random(seed), featured, varying
        self.choose = self.random.choice
        self.services = itertools.cycle(self.random.sample(SERVICES, len(SERVICES))) if services else None
        self.keys = itertools.cycle(self.random.sample(VARYING_KEYS, len(VARYING_KEYS)) if varying else [])
        lengths, self.limit = SIZES[self.choose(["tiny", "tails"] * 3 + ["empty", "matrices", "matrices", "long"])]
        self.lengths = [self.choose(choices) for choices in lengths]
        self.float = self.choose(["float16"] + ["float32", "float64"] * 4)
        self.values = namespace()
        self.types = {}
        self.visible, self.statements = [], []
        self.depth = self.order = 0
        self.repeats = 1  # how many lanes run the function that is being written
        self.inside, self.earlier = [], []  # the transforms around it, and the statements ahead of it
        self.counters = {}  # of the loops around it, each with the most trips that its loop makes

    def chance(self, probability):
        return self.random.random() < probability

    def fits(self, shape):
        return len(shape) <= 4 and math.prod(max(n, 1) for n in shape) * self.repeats <= self.limit

    def shape(self, name):
        return self.types[name][0]

    def dtype(self, name):
        return self.types[name][1]

    # Variables

    def variable(self, value):
        name = f"v{len(self.types)}"
        self.values[name], self.types[name] = value, (value.shape, value.dtype.name)
        return name

    def argument(self, shape, dtype):
        return self.variable(pb.asarray(data(shape, dtype, len(self.types))))

    def any_shape(self):
        shape = tuple(self.choose(self.lengths) for _ in range(self.choose([0, 1, 1, 2, 2, 2, 3])))
        return shape if self.fits(shape) else self.any_shape()

    def any_dtype(self):
        return self.float if self.chance(0.75) else self.choose([*FLOATS[1:], *INTEGERS, "bool"])

    def operand(self, accept=lambda shape, dtype: True):
        """A visible variable, most likely a recent one, or else a new argument."""
        found = [name for name in self.visible if accept(*self.types[name]) and self.fits(self.shape(name))]
        if found and self.chance(0.93):
            return found[-1 - int(self.random.expovariate(0.6)) % len(found)]
        candidates = ((self.any_shape(), self.any_dtype()) for _ in range(200))
        self.visible.append(self.argument(*next((c for c in candidates if accept(*c)), ((1, 1), self.float))))
        return self.visible[-1]

    def array(self):
        return self.operand(lambda shape, dtype: shape)

    def real(self):
        return self.operand(lambda shape, dtype: dtype in FLOATS)

    def conversion(self, name, dtype):
        """Stays where NumPy defines the result, and keeps floats small."""
        if self.dtype(name) == dtype:
            return name
        if self.dtype(name) in FLOATS and dtype not in FLOATS:
            return f"({name} > 0.1)" if dtype == "bool" else f"(pb.sin({name}) * 4 + 4.5).astype('{dtype}')"
        if self.dtype(name) in INTEGERS and dtype in FLOATS:
            return f"(({name} % 7).astype('{dtype}') / 4)"
        return f"{name}.astype('{dtype}')"

    def fitted(self, shape, dtype, source=None, exactly=True):
        """A variable of this type, made from `source` by reducing, transposing and broadcasting it."""
        if source is None and self.chance(0.2):
            return self.argument(shape, dtype)
        source = source or self.operand()
        places = [None] * len(shape)  # the axis of the source that each axis takes
        for axis, n in reversed(list(enumerate(self.shape(source)))):
            free = [k for k, m in enumerate(shape) if m == n and places[k] is None]
            if free:
                places[free[-1]] = axis
        text, kept = self.conversion(source, dtype), sorted(axis for axis in places if axis is not None)
        if dropped := tuple(axis for axis in range(len(self.shape(source))) if axis not in kept):
            count = math.prod(self.shape(source)[axis] for axis in dropped)
            text += f".mean({dropped})" if dtype in FLOATS and count else f".sum({dropped}).astype('{dtype}')"
        if (order := [kept.index(axis) for axis in places if axis is not None]) != sorted(order):
            text += f".transpose({order})"
        if kept and None in places:
            text += f"[{', '.join('None' if axis is None else ':' for axis in places)}]"
        if exactly and None in places:
            text = f"pb.broadcast_to({text}, {shape})"
            if self.chance(0.6):
                text += f" + {self.argument(shape, dtype)}"
        return source if text == source else self.assign(text)

    def index(self, shape, length):
        """Positions on an axis of that length, some of them negative."""
        counters = [name for name, trips in self.counters.items() if trips <= length]
        if counters and self.chance(0.6):
            counter = self.choose(counters)
            return self.counted_index(shape, length, counter, self.counters[counter])
        if self.chance(0.4):
            return self.constant_index(shape, length) + f" - {length}" * self.chance(0.3)
        if len(shape) == 1 and self.chance(0.4):
            positions = f"(pb.arange({shape[0]}) * {self.choose([1, -1, 7])} + {self.fitted((), 'int64')})"
        else:
            positions = self.fitted(shape, self.choose(["int64", "int32"]))
        return f"{positions} % {length}" + f" - {length}" * self.chance(0.3)

    def constant_index(self, shape, length):
        """Positions that the compiler can see: all alike, alike along all axes but one, in runs, or in no order."""
        choices = [f"np.zeros({shape}, int)", f"np.full({shape}, {self.random.randrange(length)})"]
        choices += [f"np.arange({math.prod(shape)}).reshape({shape}) // {self.choose([1, 2, 16])} % {length}"]
        choices += [f"data({shape}, 'int32', {self.random.randrange(9)}) % {length}"]
        if len(shape) > 1:
            choices += [f"np.indices({shape})[{self.random.randrange(len(shape))}] % {length}"] * 2
        return self.choose(choices)

    def counted_index(self, shape, length, counter, trips):
        """Constant positions that move with a loop's counter, and stay on the axis without a remainder being taken."""
        moving = self.choose([counter, counter, f"{trips - 1} - {counter}"])
        return f"{moving} + {self.constant_index(shape, length - trips + 1)}"

    def window(self, length):
        start, stop = self.choose([("", ""), (1, ""), ("", -1), (1, -1), (length // 2, ""), ("", min(self.lengths))])
        return self.choose([f"{start}:{stop}"] * 3 + [f"{start}:{stop}:2", "::-1", "::-3"])

    # Statements

    def emit(self, text, functions=()):
        """`text` assigns to `{0}`, `{1}` and so on."""
        targets = [f"v{len(self.types) + k}" for k in range(len(set(re.findall(r"{\d+}", text))))]
        statement = Statement(tuple(targets), text.format(*targets), tuple(functions))
        try:
            exec("\n".join(statement.lines()), self.values)
        except Exception as cause:
            function = Function("f", "", (*self.earlier, *self.statements, statement), listed(targets))
            raise Unfinished(Program(function.pruned(), self.types)) from cause
        self.statements.append(statement)
        self.visible += [self.variable(self.values[name]) for name in targets]
        return targets

    def assign(self, expression):
        return self.tamed(*self.emit("{0} = " + expression))

    def tamed(self, name):
        largest = float(np.abs(self.values[name].numpy()).max(initial=0)) if self.dtype(name) in FLOATS else 0
        return self.assign(f"{name} * {2.0 ** -int(math.log2(largest))}") if 4 < largest < math.inf else name

    def elementwise(self):
        x = self.operand()
        shape, dtype = self.types[x]
        if self.chance(0.15):
            wider = (self.choose(self.lengths), *shape)
            shape = wider if self.fits(wider) else shape
        formula = self.choose(
            FLOAT_FORMULAS if dtype in FLOATS else INTEGER_FORMULAS if dtype in INTEGERS else BOOLEAN_FORMULAS
        )
        self.assign(formula.format(x=x, y="{y}" in formula and self.fitted(shape, dtype, exactly=False)))

    def selection(self):
        x = self.operand()
        y = self.fitted(*self.types[x], exactly=False)
        self.assign(f"pb.where({self.fitted(self.shape(x), 'bool', exactly=False)}, {x}, {y})")

    def cast(self):
        self.assign(self.conversion(self.operand(), self.any_dtype()) + ".copy()")

    def constant(self):
        shape, dtype = self.any_shape(), self.any_dtype()
        ramp = f"(pb.arange({math.prod(shape)}) % 3).astype('{dtype}').reshape({shape})"
        table = f"pb.asarray(data({shape}, '{dtype}', 0))"
        self.assign(self.choose([f"pb.zeros({shape}, '{dtype}')", f"pb.ones({shape}, '{dtype}')", ramp, table]))

    def reduction(self):
        x = self.array()
        shape = self.shape(x)
        axes = tuple(sorted(self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))))
        count, real = math.prod(shape[axis] for axis in axes), self.dtype(x) in FLOATS
        kinds = ["any", "all"] * (not real) + ["sum"] * 3 * (count < 5000 or self.dtype(x) != "float16")
        kinds += ["max", "min", "argmax"] * (count > 0) + ["prod"] * (count < 6)
        kinds += ["mean", "logsumexp", "var"] * (count > 0 and real)
        kind = self.choose(kinds)
        self.assign(f"pb.{kind}({x}, axis={axes[0] if kind == 'argmax' else axes}, keepdims={self.chance(0.4)})")

    def running(self):
        x = self.array()
        axis = self.random.randrange(len(self.shape(x)))
        kind = "cumprod" if self.shape(x)[axis] < 6 and self.chance(0.4) else "cumsum"
        self.assign(f"pb.{kind}({x}, axis={axis})")

    def rearrangement(self):
        x = self.array()
        shape = self.shape(x)
        order, cut = self.random.sample(range(len(shape)), len(shape)), self.random.randrange(len(shape))
        merged = (*shape[:cut], math.prod(shape[cut:]))
        choices = [f"{x}.transpose({order})", f"{x}.T", f"{x}.reshape({tuple(shape[axis] for axis in order)})"]
        self.assign(self.choose([*choices, f"{x}.reshape({merged})", f"pb.roll({x}, 2, {cut})"]))

    def slicing(self):
        x = self.array()
        items = [str(self.random.randrange(-n, n)) if n and self.chance(0.2) else self.window(n) for n in self.shape(x)]
        self.assign(f"{x}[{', '.join(items)}]")

    def stencil(self):
        x = self.real()
        before = ":, " * self.random.randrange(len(self.shape(x))) if self.shape(x) else None
        self.assign(f"-{x}" if before is None else f"{x}[{before}2:] - {x}[{before}1:-1] * {x}[{before}:-2]")

    def padding(self):
        x = self.array()
        widths = tuple((self.choose([0, 0, 1, 3]), self.choose([0, 1, 2])) for _ in self.shape(x))
        self.assign(f"pb.pad({x}, {widths}, constant_values={self.choose([0, 0, 1])})")

    def joining(self):
        x = self.array()
        shape, dtype = self.types[x]
        parts = [x, *(self.fitted(shape, dtype) for _ in range(self.choose([1, 1, 2])))]
        kind = "stack" if len(shape) < 3 and self.chance(0.4) else "concatenate"
        self.assign(f"pb.{kind}([{', '.join(parts)}], axis={self.random.randrange(len(shape))})")

    def subscript(self, x):
        """Index arrays on one or two axes of `x`, or slices."""
        shape = self.shape(x)
        axis, positions = self.random.randrange(len(shape)), self.choose([(), self.any_shape()[:2]])
        if not all(shape) or self.chance(0.2) or not self.fits(positions + shape[:axis] + shape[axis + 1 :]):
            return ", ".join(map(self.window, shape))
        return ", ".join([":"] * axis + [self.index(positions, n) for n in shape[axis : axis + self.choose([1, 1, 2])]])

    def gather(self):
        x = self.array()
        self.assign(f"{x}[{self.subscript(x)}]")

    def scatter(self, x=None):
        x = x or self.array()
        subscript = self.subscript(x)
        update = self.fitted(eval(f"{x}[{subscript}]", self.values).shape, self.dtype(x), exactly=self.chance(0.7))
        if self.dtype(x) != "float16" and self.chance(0.25):  # which stops growing when many terms go to one element
            return self.emit(f"{{0}} = added({x}, np.s_[{subscript}], {update})")[0]
        return self.emit(f"{{0}} = {x}.copy(); {{0}}[{subscript}] {self.choose(['=', '=', '+='])} {update}")[0]

    def varying(self):
        """Reads or writes a part of an array whose length is known only at run time."""
        x = self.operand(lambda shape, dtype: shape and dtype in FLOATS and math.prod(shape) < 5000)
        shape, axis = self.shape(x), self.random.randrange(len(self.shape(x)))
        n, y = shape[axis], self.fitted(*self.types[x])

        def bound():
            if self.counters and self.chance(0.6):
                return f"({self.choose(list(self.counters))} + {self.choose([0, 0, 1, -1])})"
            return f"({self.fitted((), 'int64')} * 7 % {n + 3} - 1)"

        needs = {"i": bound, "j": bound, "mask": lambda: self.fitted((n,), "bool")}
        needs["positions"] = lambda: f"{self.fitted((min(n, 5),), 'int64')} % {max(n, 1)}"
        key = f"np.s_[{':, ' * axis}{filled(next(self.keys), needs, n=n)}]"
        numbers = {"axis": axis, "n": max(n, 1), "size": max(math.prod(shape), 1)}
        self.assign(
            self.choose(VARYING_FORMULAS).format(x=x, y=y, a=f"{x}[{key}]", b=f"{y}[{key}]", key=key, **numbers)
        )

    def product(self):
        x = self.operand(lambda shape, dtype: shape and (dtype in FLOATS or math.prod(shape) < 5000))
        lengths = dict(zip("abcd", self.shape(x), strict=False)) | {"z": self.choose(self.lengths)}
        left = "abcd"[: len(self.shape(x))]
        if self.chance(0.5):
            right, out = left[-1] + "z", left[:-1] + "z"
        else:
            right = self.random.sample(left, self.random.randint(1, len(left))) + ["z"] * self.chance(0.7)
            out = [k for k in lengths if (k in left) != (k in right) or (k in left and self.chance(0.3))]
            right, out = ("".join(self.random.sample(labels, len(labels))) for labels in (right, out))
        if all(self.fits([lengths[label] for label in labels]) for labels in (right, out)):
            y = self.fitted(tuple(lengths[label] for label in right), self.dtype(x))
            plain = (right, out) == (left[-1] + "z", left[:-1] + "z")
            self.assign(f"{x} @ {y}" if plain else f"pb.einsum('{left},{right}->{out}', {x}, {y})")

    def example(self, name=None):
        """A primitive as its own tests call it. A new one takes over few draws, so most programs stay as they were."""
        salt = self.random.randbytes(4)
        name = name or min(ANYWHERE, key=lambda name: hashlib.sha1(salt + name.encode()).digest())
        number = self.random.randrange(len(CASES[name]))
        case, call = CASES[name][number], f"CASES[{name!r}][{number}]"
        dtypes = [dtype.name for dtype in case.dtypes if dtype.name in [*FLOATS, *INTEGERS, "bool"]]
        if not dtypes or case.order < min(self.order, 2):
            return
        dtype = self.float if self.float in dtypes and self.chance(0.8) else self.choose(dtypes)
        (low, high), shape = case.domain, self.shape(self.operand())
        any_shape = isinstance(case.primitive, Elementwise) and all(isinstance(x, tuple) for x in case.operands)

        def operand(k, x):
            if not isinstance(x, tuple):
                return f"{call}.arguments('{dtype}')[{k}]"
            x = self.fitted(shape if any_shape else x, dtype)
            if dtype in FLOATS:
                return f"pb.sin({x} + 0.3) * {(high - low) * 0.49:.4} + {(high + low) / 2:.4}"
            return x if dtype == "bool" else f"{x} % 5"

        expression = f"{call}({', '.join(operand(k, x) for k, x in enumerate(case.operands))})"
        slots = listed(f"{{{k}}}" for k in range(len(eval(expression, self.values))))
        for result in self.emit(f"{slots} = {expression}"):
            self.tamed(result)

    def ordering(self):
        x = self.array()
        axis, table = (
            self.random.randrange(len(self.shape(x))),
            self.fitted((self.choose(self.lengths),), self.dtype(x)),
        )
        choices = [f"pb.sort({x}, axis={axis})"] * 3 + [f"pb.argsort({x}, axis={axis}, stable=True)"]
        choices += [f"pb.searchsorted(pb.sort({table}), {x})"]
        choices += [f"pb.median({x}, axis={axis})"] * (self.dtype(x) in FLOATS and all(self.shape(x)))
        self.assign(self.choose(choices))

    def linear_algebra(self):
        """On matrices whose eigenvalues and singular values lie well apart, and away from zero."""
        n, dtype = self.choose([1, 2, 3, 4, 9]), self.float if self.float != "float16" else "float32"
        shape = (*self.choose([(), (), (min(self.lengths),)]), n, n)
        a = self.emit(
            f"{{0}} = pb.tanh({self.fitted(shape, dtype)}) / {4 * n} + pb.diag(pb.arange(1, {n + 1}, dtype='{dtype}'))"
        )[0]
        b = self.fitted((*shape[:-1], self.choose([1, 2, 5])), dtype)
        formula = self.choose(LINEAR_ALGEBRA)
        self.assign("pb.linalg." + formula.format(a=a, b=b, symmetric=f"{a} + {a}.mT"))

    def filtering(self):
        x = self.operand(lambda shape, dtype: shape and all(shape) and dtype != "bool")
        length, dtype = max(self.shape(x)), self.dtype(x)
        taps = self.choose([n for n in (1, 2, 3, 4, 9, 33, 70) if n * length * self.repeats <= 20 * self.limit] or [1])
        vectors = [self.fitted((length,), dtype, x), self.fitted((taps,), dtype)]
        self.random.shuffle(vectors)
        kind, mode = self.choose(["convolve", "correlate"]), self.choose(["full", "same", "valid"])
        self.assign(f"pb.{kind}({', '.join(vectors)}, '{mode}')")

    def image(self):
        rank, groups, small = self.choose([1, 2, 2]), self.choose([1, 1, 1, 2]), self.repeats > 8
        taps, stride, dilation = self.choose([1, 2, 3, 3, 5]), self.choose([1, 1, 2, 3]), self.choose([1, 1, 2])
        channels, filters = (groups * self.choose([1, 2] if small else [1, 3, 8, 17]) for _ in range(2))
        lengths = [dilation * taps + self.choose([0, 1] if small else [0, 1, 6, 19]) for _ in range(rank)]
        shape, padding = (self.choose([1, 2, 3]), channels, *lengths), self.random.randint(0, taps // 2)
        if math.prod(shape) * self.repeats > max(self.limit, 20_000):
            return
        x, steps = self.fitted(shape, self.float), f"stride={stride}, padding={padding}"
        kind = self.choose(["conv"] * 3 + ["conv_transpose"] * 2 * (rank == 2) + ["max_pool", "avg_pool"])
        if "pool" in kind:
            self.assign(f"pb.nn.{kind}{rank}d({x}, {taps}, {steps}, ceil_mode={self.chance(0.3)})")
            return
        first, second = (filters, channels) if kind == "conv" else (channels, filters)
        weight = self.fitted((first, second // groups, *[taps] * rank), self.float)
        bias = self.fitted((filters,), self.float) if self.chance(0.5) else None
        if kind == "conv_transpose":
            steps += f", output_padding={self.random.randrange(stride)}"
        elif stride == 1 and self.chance(0.3):
            steps = "padding='same'"
        self.assign(f"pb.nn.{kind}{rank}d({x}, {weight}, {bias}, {steps}, dilation={dilation}, groups={groups})")

    def layer(self):
        x = self.operand(lambda shape, dtype: len(shape) > 1 and all(shape) and dtype in FLOATS)
        (shape, dtype), formula = self.types[x], self.choose(LAYERS)
        if "attention" in formula and not self.fits((*shape[:-1], shape[-2])):
            return
        needs = {
            "y": lambda: self.fitted(shape, dtype),
            "row": lambda: self.fitted(shape[-1:], dtype),
            "channel": lambda: self.fitted(shape[1:2], dtype),
            "labels": lambda: f"{self.fitted(shape[:1] + shape[2:], 'int64')} % {shape[1]}",
        }
        self.assign("pb.nn." + filled(formula, needs, x=x, n=shape[-1]))

    def storage(self):
        x = self.operand(lambda shape, dtype: len(shape) == 2 and dtype in FLOATS)
        self.assign(f"pb.where({x} > 0.3, {x}, 0).tostype('{self.choose(['csr', 'row_sparse'])}')")

    def draw(self):
        if {"custom_jvp", "custom_vjp"}.isdisjoint(self.inside):  # their rules call the function a second time
            x = self.real()
            self.assign(self.choose(DRAWS).format(x=x, shape=self.shape(x)) + f".astype('{self.dtype(x)}')")

    def service(self):
        x = self.real()
        x = self.assign(f"pb.nan_to_num({x}).astype('{'float32' if self.dtype(x) == 'float16' else self.dtype(x)}')")
        self.assign(next(self.services).format(x=x))

    def custom_rule(self, x=None):
        """A rule that is written out, as a few steps that are linear in the tangent or the cotangent."""
        x = x or self.real()
        shape, dtype = self.types[x]
        needs = {
            "c": lambda: f"pb.sin(pb.stop_gradient({self.fitted(shape, dtype, exactly=False)}))",
            "flag": lambda: self.fitted((), "bool"),
            "trips": lambda: f"{self.fitted((), 'int64')} % 3",
            "n": lambda: shape[0],
            "rows": lambda: self.constant_index(shape[:1], shape[0]),
        }
        formulas = LINEAR_STEPS + LINEAR_STEPS_ON_ROWS * (bool(shape) and 0 < shape[0] < 1000)
        steps = [f"lambda t: {filled(self.choose(formulas), needs)}" for _ in range(self.random.randint(1, 3))]
        self.assign(f"{self.choose(['jvp_rule', 'vjp_rule'])}({', '.join(steps)})({x}, {self.fitted(shape, dtype)})")

    # Statements that hold functions

    def function_name(self):
        self.values["functions"] = number = self.values.get("functions", 0) + 1
        return f"g{number}"

    def function(self, examples, finish, transform="", order=0, trips=None):
        """A function of variables like the `examples`, which returns `finish(*variables)`.

        If `trips` is given, the first variable is a counter that stays below it.
        """
        outer = self.visible, self.statements, self.depth, self.order, self.inside, self.earlier, self.counters
        self.earlier = self.earlier + self.statements
        own = [self.variable(example) for example in examples]
        self.visible, self.statements, self.depth = [*self.visible, *own], [], self.depth + 1
        self.order, self.inside = self.order + order, [*self.inside, transform]
        self.counters = self.counters | ({own[0]: trips} if trips else {})
        self.block(self.random.randint(1, 7 - self.depth))
        result, body = finish(*own), tuple(self.statements)
        self.visible, self.statements, self.depth, self.order, self.inside, self.earlier, self.counters = outer
        return Function(self.function_name(), ", ".join(own), body, result).pruned()

    def examples(self, names):
        return [self.values[name] for name in names]

    def next_state(self, state):
        """Mixed with what the body computed, or else updated in place, swapped or unchanged."""
        recent = self.visible[-3:]

        def following(old):
            shape, dtype = self.types[old]
            if self.chance(0.12):
                return self.choose([name for name in state if self.types[name] == self.types[old]])
            if shape and self.chance(0.2):
                return self.scatter(old)
            if dtype in FLOATS and shape and 0 < shape[0] <= 20 and self.chance(0.15):  # rewritten row by row
                row = f"pb.full({shape[1:]}, 0.5, '{dtype}') * pb.sin({old}[k].sum())"
                return f"scan(lambda s, k: (s, {row}), (), pb.arange({shape[0]})[::-1], reverse=False)[1]"
            new = self.fitted(shape, dtype, self.choose(recent))
            mixes = [f"pb.sin({new})", f"{old} * 0.5 + pb.tanh({new})", f"{old} * pb.cos({new})"]
            return self.choose(mixes if dtype in FLOATS else [new, f"{old} ^ {new}"])

        return ", ".join(map(following, state))

    def loop(self):
        start = [self.operand() for _ in range(self.choose([1, 1, 2, 3]))]
        slots = ", ".join(f"{{{k}}}" for k in range(len(start)))
        trips = self.choose([0, 1, 2, 3, 4]) if self.chance(0.4) else f"{self.fitted((), 'int64')} % 5"
        kind = self.choose(["while_loop", "fori_loop", "scan"])
        sequence = kind == "scan" and self.operand(lambda shape, dtype: shape and shape[0] <= 20 >> self.depth)
        if sequence:
            first, most_trips = self.argument(self.shape(sequence)[1:], self.dtype(sequence)), None
        else:
            first, most_trips = self.variable(pb.zeros((), "int64")), trips if isinstance(trips, int) else 4

        def finish(step, *state):
            y = self.visible[-1] if self.fits((20, *self.shape(self.visible[-1]))) else step
            following = self.next_state(state)
            return {"while_loop": f"{step} + 1, {following}", "fori_loop": f"({following},)"}.get(
                kind, f"({following},), {y}"
            )

        body = self.function(self.examples([first, *start]), finish, trips=most_trips)
        last = f", checkpoints={self.choose([1, 2, 3])})" if self.order and self.chance(0.2) else ")"
        if kind == "while_loop":
            init = listed(["pb.zeros((), 'int64')", *start])
            call = f"_, {slots} = while_loop(lambda s: s[0] < {trips}, lambda s: {body.name}(*s), {init}{last}"
        elif kind == "fori_loop":
            call = f"{slots}, = fori_loop(0, {trips}, lambda i, s: {body.name}(i.astype('int64'), *s), {listed(start)})"
        else:
            operands = f"{listed(start)}, {sequence}, reverse={self.chance(0.3)}"
            call = f"({slots},), {{{len(start)}}} = scan(lambda s, x: {body.name}(x, *s), {operands}{last}"
        self.emit(call, [body])

    def stepping(self):
        """A longer loop, mostly in float32, often wide enough to vectorise, which indexes a table by its counter."""
        dtype = self.choose(["float32", "float32", "float32", "float64"])
        trips = self.choose([3, 8, 40] if self.depth < 2 and self.repeats == 1 else [2, 3])
        lanes = self.choose([(5,), (32,), (37,), (64,), (130,), (32, 3), (2, 48), (33, 16)])
        shape = lanes if math.prod(lanes) * self.repeats <= max(self.limit, 2000) else (2,)
        indexed, length = self.random.randint(1, len(shape)), trips + self.choose([0, 0, 2, 30])
        x, table = self.fitted(shape, dtype), self.fitted((length, *shape[indexed:]), dtype)
        index = lambda: self.counted_index(shape[:indexed], length, "t", trips)
        parts = {"w": f"{table}[{index()}]", "index": index(), "dtype": dtype, "table": table, "trips": trips}
        next_x, y, next_y = (text.format(**parts) for text in (self.choose(TIME_STEPS), *self.choose(COMPANIONS)))
        step = Function(self.function_name(), "t, x, y", (), f"{next_x}, {next_y}")
        call = self.choose(COUNTED_LOOPS).format(trips=trips, step=step.name, x=x, y=y)
        for name in self.emit("{1}, {0} = " + call, [step]):  # `x` comes last, so that what follows is likely to use it
            self.tamed(name)

    def branch(self):
        x, types = self.operand(), [self.types[self.operand()] for _ in range(self.choose([1, 1, 2]))]
        finish = lambda _: listed(self.fitted(*type, self.choose(self.visible[-2:])) for type in types)
        yes, no = (self.function(self.examples([x]), finish) for _ in range(2))
        slots = ", ".join(f"{{{k}}}" for k in range(len(types)))
        if self.chance(0.3):
            branches = ", ".join([yes.name, no.name, *self.random.choices([yes.name, no.name], k=self.choose([1, 3]))])
            self.emit(f"{slots}, = switch({self.fitted((), 'int64')} % 7 - 1, [{branches}], {x})", [yes, no])
        else:
            self.emit(f"{slots}, = cond({self.fitted((), 'bool')}, {yes.name}, {no.name}, {x})", [yes, no])

    def mapping(self):
        x = self.array()
        axis = self.choose([0, self.random.randrange(len(self.shape(x)))])
        lanes, lane = self.shape(x)[axis], self.shape(x)[:axis] + self.shape(x)[axis + 1 :]
        other = self.fitted((lanes,), self.any_dtype())
        examples = self.examples([self.argument((), self.dtype(other)), self.argument(lane, self.dtype(x))])
        outer, self.repeats = self.repeats, self.repeats * max(lanes, 1)
        self.repeats = min(self.repeats, self.limit)
        body = self.function(examples, lambda *_: self.operand())
        self.repeats = outer
        self.assign_call(f"vmap({body.name}, (0, {axis}), {self.choose([0, -1])})({other}, {x})", body)

    def assign_call(self, expression, function):
        self.tamed(*self.emit("{0} = " + expression, [function]))

    def wrapping(self):
        """A transform that changes how a function runs, and neither its values nor its derivatives."""
        x, transform = self.real(), self.choose(["jit", "checkpoint", "custom_jvp", "custom_vjp"])
        body = self.function(self.examples([x]), self.mixed, transform)
        self.assign_call(f"{transform}({body.name})({x})", body)

    def mixed(self, own):
        """An expression in both the latest variable and the float `own`."""
        latest = self.visible[-1]
        other = self.fitted(self.shape(latest), self.dtype(own), own, exactly=False)
        return f"pb.sin({self.conversion(latest, self.dtype(own))} + {other})"

    def derivative(self):
        x = self.real()
        size, outer = math.prod(self.shape(x)), self.repeats
        kinds = ["value_and_grad"] * 4 + ["jvp"] * 3 + ["vjp", "linearize"] + ["hvp"] * (not self.order)
        kinds += ["taped"] * 3 * ("taped" not in self.inside)  # a variable starts a new history on its tape
        if 0 < size < 20 and len(self.shape(x)) < 3 and self.fits((size, size)):
            kinds += ["jacfwd", "jacrev"] * 2 + ["hessian"] * (not self.order)
        kind = self.choose(kinds)

        def finish(own):
            if self.chance(0.2):  # here the derivative is sure to pass through it
                self.custom_rule(self.assign(self.mixed(own)))
            if kind in ("jacfwd", "jacrev", "vjp"):
                return self.fitted(*self.types[own], self.assign(self.mixed(own)))
            return self.mixed(own) if kind in ("jvp", "linearize") else f"pb.sum({self.mixed(own)})"

        self.repeats = min(outer * size if kind in ("jacfwd", "jacrev", "hessian") else outer, self.limit)
        body = self.function(self.examples([x]), finish, kind, order=2 if kind in ("hvp", "hessian") else 1)
        self.repeats = outer
        call = DERIVATIVES[kind].replace("V", self.fitted(*self.types[x]) if "V" in DERIVATIVES[kind] else "")
        for name in self.emit(call.replace("F", body.name).replace("X", x), [body]):
            self.tamed(name)

    def block(self, count):
        simple = [self.elementwise] * 7 + [self.reduction, self.product, self.rearrangement, self.example] * 2
        simple += [self.selection, self.cast, self.constant, self.running, self.slicing, self.stencil]
        simple += [self.padding, self.joining, self.filtering]
        simple += [self.gather, self.scatter] * (4 if self.counters else 2) + [self.custom_rule]
        simple += [self.ordering, self.linear_algebra, self.image, self.layer, self.draw, self.storage]
        simple += [self.varying] * 30 * self.is_varying
        simple += [self.service] * 30 * bool(self.services)
        nesting = [self.loop] * 3 + [self.branch] + [self.mapping, self.wrapping, self.stepping] * 2
        nesting += [self.derivative] * 5 * (self.order < 2)
        nested = self.random.randrange(count) if self.chance([0.85, 0.7, 0.45, 0.2, 0][self.depth]) else None
        for position in range(count):
            self.choose(nesting if position == nested or self.chance(0.05 * (not self.depth)) else simple)()
        if self.featured:
            self.example(self.featured)


def generate(seed, featured=None, varying=False, services=False):
    """If a primitive is `featured`, each function ends with a use of it.

    `varying` asks for run-time lengths, and `services` for solvers and calls of Python.
    """
    writer = Writer(seed, featured, varying, services)
    writer.block(writer.random.randint(1, 3) if featured else writer.random.randint(2, 12))
    body = tuple(writer.statements)
    read = set().union(*(names_in("\n".join(s.lines())) - set(s.targets) for s in body))
    results = [name for s in body for name in s.targets if name not in read or writer.chance(0.1)]
    return Program(Function("f", "", body, listed(results)), writer.types)
