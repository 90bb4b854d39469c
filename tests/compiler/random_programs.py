"""Writes a random, valid program as Python source, from a seed.

Each statement is run on example values as it is written, which gives the shapes and dtypes that later
ones build on. A statement stays valid whatever its operands hold, so a failing program can be cut down.
"""

import math
import random
import re
from dataclasses import dataclass, field, replace

import numpy as np

import pullback as pb

FLOATS = ["float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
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


def data(shape, dtype, seed):
    generator = np.random.default_rng(seed)
    values = generator.uniform(-1.5, 1.5, shape) if dtype in FLOATS else generator.integers(-9, 10, shape)
    return np.asarray(values > 0 if dtype == "bool" else values).astype(dtype)


def namespace(**changes):
    """What a program's source may name."""
    names = ("checkpoint", "cond", "fori_loop", "scan", "vmap", "while_loop")
    return {"pb": pb, "data": data} | {name: getattr(pb, name) for name in names} | changes


def names_in(text):
    return set(re.findall(r"\bv\d+\b", text))


def listed(items):
    return f"({''.join(f'{item}, ' for item in items).removesuffix(' ')})"


@dataclass(frozen=True)
class Function:
    name: str
    parameters: str
    body: tuple
    result: str

    def lines(self):
        inner = [line for statement in self.body for line in statement.lines()]
        return [f"def {self.name}({self.parameters}):", *(f"    {line}" for line in [*inner, f"return {self.result}"])]

    def pruned(self):
        """Without the statements that its result does not need."""
        needed, body = names_in(self.result), []
        for statement in reversed(self.body):
            if needed.intersection(statement.targets):
                body.append(replace(statement, functions=tuple(f.pruned() for f in statement.functions)))
                needed |= names_in("\n".join(body[-1].lines()))
        return replace(self, body=tuple(reversed(body)))


@dataclass(frozen=True)
class Statement:
    targets: tuple
    text: str
    functions: tuple = ()

    def lines(self):
        return [*(line for function in self.functions for line in function.lines()), self.text]


@dataclass(frozen=True)
class Program:
    """Whatever variable the function reads and does not define is an argument."""

    function: Function
    types: dict = field(repr=False)

    @property
    def argument_names(self):
        text = "\n".join(self.function.lines())
        defined = names_in(" ".join(re.findall(r"def .*|^[^=\n]* = ", text, re.MULTILINE)))
        return sorted(names_in(text) - defined, key=lambda name: int(name[1:]))

    def __str__(self):
        names = self.argument_names
        values = ", ".join("data({}, {!r}, {})".format(*self.types[name], name[1:]) for name in names)
        return "\n".join([*replace(self.function, parameters=", ".join(names)).lines(), f"args = [{values}]"])


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        lengths, self.limit = SIZES[self.choose(["tiny", "tails"] * 3 + ["empty", "matrices", "matrices", "long"])]
        self.lengths = [self.choose(choices) for choices in lengths]
        self.float = self.choose(["float16"] + ["float32", "float64"] * 4)
        self.values = namespace()
        self.types = {}
        self.visible, self.statements = [], []
        self.depth = self.order = 0
        self.repeats = 1  # how many lanes run the function that is being written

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
        if len(shape) == 1 and self.chance(0.4):
            positions = f"(pb.arange({shape[0]}) * {self.choose([1, -1, 7])} + {self.fitted((), 'int64')})"
        else:
            positions = self.fitted(shape, self.choose(["int64", "int32"]))
        return f"{positions} % {length}" + f" - {length}" * self.chance(0.3)

    def window(self, length):
        start, stop = self.choose([("", ""), (1, ""), ("", -1), (1, -1), (length // 2, ""), ("", min(self.lengths))])
        return self.choose([f"{start}:{stop}"] * 3 + [f"{start}:{stop}:2", "::-1", "::-3"])

    # Statements

    def emit(self, text, functions=()):
        """`text` assigns to `{0}`, `{1}` and so on."""
        targets = [f"v{len(self.types) + k}" for k in range(len(set(re.findall(r"{\d+}", text))))]
        statement = Statement(tuple(targets), text.format(*targets), tuple(functions))
        exec("\n".join(statement.lines()), self.values)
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
        return self.emit(f"{{0}} = {x}.copy(); {{0}}[{subscript}] {self.choose(['=', '=', '+='])} {update}")[0]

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

    # Statements that hold functions

    def function(self, examples, finish, parameters=listed):
        """A function of variables like the `examples`, which returns `finish(*variables)`."""
        outer = self.visible, self.statements
        own = [self.variable(example) for example in examples]
        self.visible, self.statements, self.depth = [*self.visible, *own], [], self.depth + 1
        self.block(self.random.randint(1, 7 - self.depth))
        result, body = finish(*own), tuple(self.statements)
        (self.visible, self.statements), self.depth = outer, self.depth - 1
        header = parameters(own)[1:-1].rstrip(",")
        self.values["functions"] = number = self.values.get("functions", 0) + 1
        return Function(f"g{number}", header, body, result).pruned()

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
        first = (
            self.argument(self.shape(sequence)[1:], self.dtype(sequence)) if sequence else self.argument((), "int64")
        )

        def finish(step, *state):
            y = self.visible[-1] if self.fits((20, *self.shape(self.visible[-1]))) else step
            following = self.next_state(state)
            return {"while_loop": f"{step} + 1, {following}", "fori_loop": f"({following},)"}.get(
                kind, f"({following},), {y}"
            )

        body = self.function(self.examples([first, *start]), finish)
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

    def branch(self):
        x, types = self.operand(), [self.types[self.operand()] for _ in range(self.choose([1, 1, 2]))]
        finish = lambda _: listed(self.fitted(*type, self.choose(self.visible[-2:])) for type in types)
        yes, no = (self.function(self.examples([x]), finish) for _ in range(2))
        slots = ", ".join(f"{{{k}}}" for k in range(len(types)))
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

    def recomputation(self):
        x = self.operand()
        body = self.function(self.examples([x]), lambda _: self.operand())
        self.assign_call(f"checkpoint({body.name})({x})", body)

    def assign_call(self, expression, function):
        self.tamed(*self.emit("{0} = " + expression, [function]))

    def derivative(self):
        x, reverse = self.real(), self.chance(0.65)

        def finish(own):
            y = self.conversion(self.visible[-1], self.dtype(x))
            z = self.fitted(self.shape(self.visible[-1]), self.dtype(x), own, exactly=False)
            return f"pb.sum(pb.sin({y} + {z}))" if reverse else f"{y} * {z}"

        self.order += 1
        body = self.function(self.examples([x]), finish)
        self.order -= 1
        if reverse:
            call = f"pb.value_and_grad({body.name})({x})"
        else:
            call = f"pb.jvp({body.name}, {x}, {self.fitted(*self.types[x])})"
        for name in self.emit("{0}, {1} = " + call, [body]):
            self.tamed(name)

    def block(self, count):
        simple = [self.elementwise] * 7 + [self.reduction, self.product, self.rearrangement] * 2
        simple += [self.selection, self.cast, self.constant, self.running, self.slicing, self.stencil]
        simple += [self.padding, self.joining, self.gather, self.scatter]
        nesting = [self.loop] * 3 + [self.branch, self.mapping, self.mapping] + [self.derivative] * 4 * (self.order < 2)
        nesting += [self.recomputation] * (self.order > 0)
        nested = self.random.randrange(count) if self.chance([0.85, 0.7, 0.45, 0.2, 0][self.depth]) else None
        for position in range(count):
            self.choose(nesting if position == nested or self.chance(0.05 * (not self.depth)) else simple)()


def generate(seed):
    writer = Writer(seed)
    writer.block(writer.random.randint(2, 12))
    body = tuple(writer.statements)
    read = set().union(*(names_in("\n".join(s.lines())) - set(s.targets) for s in body))
    results = [name for s in body for name in s.targets if name not in read or writer.chance(0.1)]
    return Program(Function("f", "", body, listed(results)), writer.types)
