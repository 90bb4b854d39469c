"""The source of a random program, kept in pieces so that statements can be dropped, and the names that it may use."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

import pullback as pb
from primitives.table import Case, borrowed, load

FLOATS = ["float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TRANSFORMS = [
    "checkpoint", "cond", "custom_linear_solve", "custom_root", "debug_print", "errstate", "fixed_point", "fori_loop",
    "hessian", "hvp", "jacfwd", "jacrev", "jit", "jvp", "linearize", "pure_callback", "scan", "switch",
    "value_and_grad", "vjp", "vmap", "while_loop",
]  # fmt: skip

CASES = {}  # the examples of the primitives' own tests, by the primitive's name
for example in load()[0]:
    CASES.setdefault(example.primitive.name, []).append(example)
ANYWHERE = list(CASES)  # the rest run only on the CPU, so a program has them only where they are featured
for primitive in borrowed():
    shapes = [(3, 4)] * (len(primitive.takes.replace("o", "")) + primitive.takes.count("z"))
    CASES[primitive.name] = [Case(primitive, shapes, None, dtypes=["float64"], domain=(0.2, 0.8), order=0)]


def data(shape, dtype, seed):
    generator = np.random.default_rng(seed)
    values = generator.uniform(-1.5, 1.5, shape) if dtype in FLOATS else generator.integers(-9, 10, shape)
    return np.asarray(values > 0 if dtype == "bool" else values).astype(dtype)


def custom_jvp(f):
    """`f`, with its true derivative as a custom rule."""
    wrapped = pb.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: pb.jvp(f, primals, tangents))
    return wrapped


def custom_vjp(f):
    wrapped = pb.custom_vjp(f)
    wrapped.defvjp(lambda x: (f(x), x), lambda x, cotangent: pb.vjp(f, x)[1](cotangent))
    return wrapped


def chained(steps, t):
    for step in steps:
        t = step(t)
    return t


def jvp_rule(*steps):
    """`tanh(x) + y`, with the derivative of `A(sin(x) * y)`, where the linear `steps` make up `A`.

    That is not its true derivative, so a transform that overlooks the rule gives other numbers.
    """
    f = pb.custom_jvp(lambda x, y: pb.tanh(x) + y)

    @f.defjvp
    def rule(primals, tangents):
        (x, y), (dx, dy) = primals, tangents
        return f(x, y), chained(steps, pb.cos(x) * y * dx + pb.sin(x) * dy)

    return f


def vjp_rule(*steps):
    """As `jvp_rule`, but the `steps` make up the transpose of `A`."""
    f = pb.custom_vjp(lambda x, y: pb.tanh(x) + y)

    def backward(saved, cotangent):
        (x, y), pulled = saved, chained(steps, cotangent)
        return pulled * pb.cos(x) * y, pulled * pb.sin(x)

    f.defvjp(lambda x, y: (f(x, y), (x, y)), backward)
    return f


def added(x, index, values):
    x = x.copy()
    np.add.at(x, index, values)
    return x


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def taped(f):
    """`value_and_grad`, by the tape."""

    def differentiated(x):
        x = x.copy()
        x.attach_grad()
        with pb.autograd.record(train_mode=False):
            y = f(x)
        y.backward()
        return y.detach(), x.grad

    return differentiated


def namespace(**changes):
    """What a program's source may name."""
    helpers = [added, assigned, custom_jvp, custom_vjp, data, jvp_rule, taped, vjp_rule]
    own = {"CASES": CASES, "np": np, "pb": pb} | {helper.__name__: helper for helper in helpers}
    return own | {name: getattr(pb, name) for name in TRANSFORMS} | changes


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
