"""Where things are, for every row of the tables of expressions and for the other front ends.

NumPy runs the programs here, even if there is a GPU: there are thousands, and other tests check the kernels.
"""

import ast
import functools
import inspect
import re
import runpy
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pullback as pb
from backends.cuda.comparing import assert_close, from_gpu, normal, to_gpu
from pullback.backends.cuda import driver, values
from pullback.backends.cuda.executable import Dense
from pullback.core import tree
from pullback.debugging.rules import setting

MIXED = r'"cuda" meets .* on "cpu"'


@pytest.fixture(autouse=True)
def traffic(monkeypatch):
    """Memory is a NumPy array. Notes the number of elements in each copy, and each program that would be compiled."""
    seen = SimpleNamespace(up=[0], down=[0], programs=[])

    def executable(program, donated):
        def run(*args):
            with setting(staging=None, watch=None), np.errstate(all="ignore"):
                results = program(*(x.memory.reshape(x.shape) for x in args))
            results = list(map(np.array, results))
            for argument, result in donated.items():
                args[argument].memory.flat = results[result]
            return [Dense(y, y.shape, y.dtype) for n, y in enumerate(results) if n not in donated.values()]

        seen.programs.append(program)
        return run

    def download(memory, shape, dtype):
        seen.down.append(memory.size)
        return memory.reshape(shape).copy()

    monkeypatch.setattr(values, "Executable", executable)
    monkeypatch.setattr(driver, "upload", lambda x: seen.up.append(x.size) or np.array(x))
    monkeypatch.setattr(driver, "download", download)
    monkeypatch.setattr(driver, "is_private", lambda x: False)
    monkeypatch.setattr(driver, "duplicate", lambda memory, size: memory.copy())
    for name in ("_single", "_window"):  # whose programs keep their executables
        monkeypatch.setattr(values, name, functools.cache(getattr(values, name).__wrapped__))
    return seen


def expressions(rows, inputs, **helpers):
    """The text of each one that uses an input, a function of those that it uses, and them."""
    scope = {"np": np, "xp": pb, "nn": pb.nn, "fft": pb.fft, "random": pb.random, **helpers}
    for text in (ast.unparse(node) for row in rows for node in ast.parse(f"[{row}]", mode="eval").body.elts):
        names = [name for name in compile(text, "row", "eval").co_names if name in inputs]
        if names and not re.search(r"\.(ones|eye|arange)\(", text):  # which makes an array on the CPU
            yield text, eval(f"lambda {', '.join(names)}: {text}", scope), [inputs[name] for name in names]


def table(path, *names):
    found = runpy.run_path(Path(__file__).parents[2] / path)
    rows = [row for name in names for row in found[name]]
    return list(expressions(rows, found["INPUTS"], **getattr(found["TABLE"], "helpers", {})))


_rng = np.random.default_rng(0)
SHAPES = {"s": (), "u": (3,), "v": (4,), "m": (3, 4), "x": (2, 3, 4, 4), "w": (3, 3, 2, 2), "z": (0, 3)}
INPUTS = {name: np.asarray(_rng.uniform(0.1, 0.9, shape)) for name, shape in SHAPES.items()} | {
    "i": _rng.integers(0, 2, (6, 2)),
    "j": np.array([2, 0, 2]),
    "b": _rng.random((3, 4)) < 0.5,
    "g": np.array([np.nan, 1, -0.0, np.nan, 0, 1]),
    "c": np.array([1j, 1, complex(1, np.nan), 1j, complex(np.nan, 0), 2 + 1j]),
}
ROWS = """
m[b], m[:, b[0]], x[:, b], x[s > 0], m[m > 1], z[z > 0], u[j], m[j, 1:], xp.nonzero(x > 0.5)
xp.unique(i, True, True, True, 0), xp.unique(g, True, True, True), xp.unique(g, axis=0), xp.unique(z, axis=1)
xp.unique(c, True, True, True), xp.unique_all(c), xp.unique_all(s), xp.unique(g[:, None], axis=0), xp.unique_all(z)
xp.repeat(m, j, 0), xp.delete(m, b[0], 1), xp.delete(u, j), xp.isnan(i), xp.isfinite(b), i < 2**70, -(2**70) < i
np.take(m, np.array([1, 0])), np.add.reduce(m), m.reshape(np.array([4, 3])), np.pad(m, np.array([1, 2]))
xp.logsumexp(z, 0), xp.linalg.norm(z, np.inf, 0), xp.median(z.T, 1), xp.polyval(u[:0], v), xp.cumulative_sum(u[:0])
fft.fft(m), fft.irfft(m, 9), fft.rfft2(x), fft.fftshift(m), fft.hfft(c[:2]), fft.fftfreq(4, s), fft.rfftfreq(4, s)
nn.linear(m, m, u), nn.conv1d(x[0], w[:, :, 0, :1].repeat(2, 1)[:, :4], u), nn.conv2d(x, w, u, padding=1)
nn.conv_transpose2d(x, w, u, 2), nn.max_pool2d(x, 2, padding=1), nn.max_pool1d(m, 2), nn.avg_pool1d(m, 2)
nn.avg_pool2d(x, 3, 2, 1, True, False), nn.adaptive_avg_pool2d(x, 3), nn.embedding(j, m, 0), nn.dropout(m, 0.3, True)
nn.batch_norm(x, u, u, u, u), nn.batch_norm(x, u.copy(), u.copy(), training=True), nn.layer_norm(m, 4, v, v)
nn.rms_norm(m, 4, v), nn.relu(m), nn.gelu(m), nn.silu(m), nn.leaky_relu(m), nn.sigmoid(m), nn.softplus(m)
nn.softmax(m), nn.log_softmax(m), nn.softmax(z, 0), nn.mse_loss(m, x[0, :, 0]), nn.mse_loss(z, z, "sum")
nn.cross_entropy(m, j, v, label_smoothing=0.1), nn.cross_entropy(m, x[0, :, 0]), nn.dropout(m, s, True)
nn.binary_cross_entropy_with_logits(m, x[0, :, 0], v, pos_weight=v), nn.scaled_dot_product_attention(m, x, x, b)
nn.scaled_dot_product_attention(x, x, x, dropout_p=0.2, is_causal=True), xp.sparse.csr(u, j, [0, 1, 3], (2, 3))
nn.interpolate(x, 5), nn.interpolate(x, 3, mode="bicubic"), nn.group_norm(x, 3, u, u), nn.one_hot(j, 3)
nn.nll_loss(m, j, v), nn.huber_loss(m, v), nn.kl_div(m, v), nn.ctc_loss(x[0, :, :3], j[:, None] + 1, [3] * 3, j // 2)
xp.topk(m, 2), nn.init.orthogonal_(m.copy()), nn.init.normal_(m.copy()), nn.normalize(m), xp.tree.ravel([m, v])[0]
random.uniform(m, v), random.normal(s, size=3), random.normal(m, v), random.lognormal(v), random.exponential(v)
random.laplace(v), random.gumbel(v), random.logistic(v), random.multivariate_normal(u, m @ m.T, 2)
random.gamma(2, v), random.beta(xp.ceil(s), [1, 2]), random.dirichlet(j + 1), random.chisquare(j + 1)
random.standard_t(j + 1), random.poisson(20 * v), random.binomial(50 * j, u), random.geometric(v), random.bernoulli(m)
random.integers(j + 1), random.randint(j, 9, (2, 3)), random.categorical(m), random.permutation(m, 1)
random.choice(m, 2), random.choice(m, 2, False), random.choice(3, 2, p=u / u.sum())
random.choice(m, 2, False, u / u.sum()), xp.scan(lambda c, y: (c * y, c), v, m)
xp.cond(s > 0, xp.add, xp.subtract, m, v), xp.cond(True, xp.add, xp.hypot, m, v)
xp.fori_loop(0, j[0], lambda n, c: (c[0] * c[1][n], c[1]), (v, m)), xp.checkpoint(xp.sin)(m)
xp.while_loop(lambda c: c[1] < 3, lambda c: (c[0], c[1] + c[0].sum()), (v, 0.0))
xp.hessian(lambda y: (y * y).sum())(v), xp.jacrev(lambda y: y[:0])(v), xp.hvp(xp.sum, v, v), xp.vmap(xp.ones_like)(m)
xp.jit(xp.add)(m, v), xp.jit(xp.zeros_like)(m), xp.jit(lambda y, n: y[n])(m, j), xp.vmap(lambda y: 1.0)(m)
""".strip().splitlines()
TABLES = {
    "functions": table("numpy/test_functions.py", "ROWS"),
    "everyday": table("numpy/test_everyday.py", "EVERYDAY", "SHAPED_BY_DATA"),
    "linalg": table("linalg/test_linalg_values.py", "ROWS", "EMPTY"),
    "special": table("test_special.py", "ROWS"),
    "others": list(expressions(ROWS, INPUTS)),
}
each_table = pytest.mark.parametrize("table", TABLES.values(), ids=list(TABLES))


@contextmanager
def naming(text):
    try:
        yield
    except BaseException as failure:
        failure.add_note(text)
        raise


def arrays(f, *args):
    pb.random.seed(0)
    return [y for y in tree.flatten(f(*args))[0] if isinstance(y, pb.Array)]


def gradients(f, *args):
    loss = lambda *xs: sum((y.sum() for y in arrays(f, *xs) if y.dtype.kind == "f"), 0.0)
    return arrays(pb.grad(loss, [n for n, x in enumerate(args) if x.dtype.kind == "f"]), *args)


def lanes(f, *args):
    return arrays(pb.vmap(lambda *xs: arrays(f, *xs)), *(pb.stack([x, x]) for x in args))


@each_table
@pytest.mark.parametrize("way", [arrays, gradients, lanes])
def test_results_are_the_cpus_and_stay_on_the_gpu(table, way, traffic):
    for text, f, args in table:
        with naming(text):
            try:
                expected = way(f, *map(pb.asarray, args))
            except (TypeError, IndexError):  # a shape depends on the lane, or there is no derivative
                assert way is not arrays
                continue
            traffic.down[:] = [0]
            results = way(f, *to_gpu(args))
            assert max(traffic.down) <= 2  # a count, or the random state
            if results or expected:
                assert_close(from_gpu(results), expected, slack=100)


def with_one_left(table, convert):
    """Each call with one of its inputs converted, that input, and the others on the GPU."""
    for text, f, args in table:
        for left, x in enumerate(args):
            if len(args) > 1 and x.shape:
                yield text, f, x, [convert(y) if n == left else to_gpu(y) for n, y in enumerate(args)]


# These only read a number from one array for another, or never combine the two.
APART = r"xp\.(atleast_|roll|fori_loop\(0, j)"
INDEXING = r"^\w\[|take|scatter_add|delete|repeat|csr|ctc_loss|y\[n\]"


@each_table
@pytest.mark.parametrize("convert", [pb.asarray, np.asarray])
def test_an_array_on_the_cpu_is_refused_unless_it_is_an_index(table, convert):
    for text, f, x, args in with_one_left(table, convert):
        with naming(text):
            if x.dtype.kind in "bi" and re.search(INDEXING, text):
                from_gpu(arrays(f, *args))
            elif not re.match(APART, text) and not (convert is np.asarray and re.match(r"\w[.[]", text)):
                with pytest.raises(ValueError, match=MIXED):
                    f(*args)


@each_table
def test_a_list_is_copied_over(table):
    for text, f, _, args in with_one_left(table, np.ndarray.tolist):
        with naming(text):
            try:
                expected = arrays(f, *(x.to_device("cpu") if isinstance(x, pb.Array) else x for x in args))
            except (AttributeError, TypeError, ValueError, IndexError):  # the expression needs an array there
                continue
            if not re.match(APART, text) and "xp.sort(" not in text:  # which makes an array on the CPU of its list
                assert_close([y.numpy() for y in arrays(f, *args)], expected, slack=100)


def test_the_result_of_a_list_and_an_array_on_the_gpu_is_there():
    rows = "m + v, m @ v, xp.where(m > 0.5, m, v), xp.trapezoid(m, v), nn.cross_entropy(m, j), random.normal(m, v)"
    for _, f, args in expressions([rows], INPUTS):
        expected = arrays(f, *map(pb.asarray, args))
        assert_close(from_gpu(arrays(f, to_gpu(args[0]), args[1].tolist())), expected)


def test_the_check_is_made_again_after_a_function_has_failed():
    here, there = pb.asarray(normal(3)), to_gpu(normal(3))
    with pytest.raises(ValueError, match="the period cannot be 0"):
        pb.interp(there, there, there, period=0)
    with pytest.raises(ValueError, match=MIXED):
        here + there


def test_an_array_that_is_moved_or_reduced_or_an_index_is_no_mixing():
    here, there = pb.asarray(normal(3, 3)), to_gpu(normal(3, 3))
    programs = [
        lambda x, y: pb.tril(y) + x.to_device("cuda"),
        lambda x, y: y * (x * 2).to_device("cuda") * x.sum(),
        lambda x, y: y[pb.argsort(x[0])],
    ]
    for f in programs:
        expected = f(there, there).numpy()
        for run in (f, pb.jit(f)):
            assert_close(from_gpu(run(here, there)), expected)
            gradient = pb.grad(lambda x, y, run=run: run(x, y).sum(), (0, 1))(here, there)
            assert [x.device for x in gradient] == ["cpu", "cuda"]
    here.attach_grad()
    with pb.autograd.record():
        total = (there * here.sum()).sum()
    total.backward(retain_graph=True)
    assert here.grad.device == pb.autograd.grad(total, here).device == "cpu"


@pytest.mark.parametrize(
    "staged",
    [
        lambda f, x: pb.fori_loop(0, 1, lambda _, y: f(y), x),
        lambda f, x: pb.while_loop(lambda y: (y == x).all(), f, x),
        lambda f, x: pb.scan(lambda y, _: (pb.cond(y[0] == y[0], f, pb.sin, y), None), x, length=1)[0],
        lambda f, x: pb.cond(True, f, pb.sin, x),
        lambda f, x: pb.checkpoint(f)(x),
    ],
)
def test_what_a_staged_function_closes_over_is_refused_unless_it_is_a_scalar_or_an_index(staged):
    x = normal(3)
    here, there, index, scalar = pb.asarray(x), to_gpu(x), pb.asarray([2, 0, 1]), pb.asarray(x[0])
    for run in (lambda f: f, pb.jit, pb.grad):
        with pytest.raises(ValueError, match=MIXED):
            run(lambda y: staged(lambda z: z + here, y).sum())(there)
    assert_close(from_gpu(staged(lambda z: z[index] * scalar, there)), x[[2, 0, 1]] * x[0])


def test_compiled_state_on_the_cpu_is_refused():
    counts, there = pb.zeros(3, int), to_gpu(normal(3))
    for f in (lambda x: x * counts, lambda x: (counts.__iadd__(1), x + 1)[1]):
        with pytest.raises(ValueError, match=MIXED):
            pb.jit(f)(there)
    with pytest.raises(ValueError, match=MIXED):
        counts[there > 0] = 1
    assert (counts.device, counts.tolist()) == ("cpu", [0, 0, 0])


@pytest.mark.parametrize("name", sorted(set(pb.random.__all__) - {"get_state", "seed", "set_state", "shuffle"}))
def test_samples_are_drawn_on_the_device_that_is_named(name, traffic):
    sample = getattr(pb.random, name)
    given = {"a": 50, "alpha": [1, 2], "b": 2, "cov": [[1]], "df": 3, "logits": [1, 2], "low": 9, "mean": [1], "n": 30}
    given |= {"p": None if name == "choice" else 0.5, "shape": 50, "size": 50, "x": 50}
    args = {name: given[name] for name in inspect.signature(sample).parameters if name in given}
    draw = lambda device: sample(50, device=device) if name in ("rand", "randn") else sample(**args, device=device)
    results = arrays(lambda: (draw("cuda"), pb.jit(lambda: draw("cuda"))(), draw("cuda")))
    assert max(traffic.up + traffic.down) <= 2
    assert_close(from_gpu(results), arrays(lambda: (draw("cpu"), draw(None), draw(None))))
    assert pb.random.normal(to_gpu(normal(3)), device="cpu").device == "cpu"


def test_masks_and_ranges_are_made_on_the_gpu(traffic):
    x = pb.ones((1, 40, 40), device="cuda")
    pb.nn.dropout(x, 0.5, True), pb.nn.scaled_dot_product_attention(x, x, x, is_causal=True)
    pb.tril(x), pb.triu(x), pb.diag(x[0, 0]), pb.eye(40, device="cuda"), pb.median(x, 1), x[x > 0], pb.unique(x)
    pb.arange(99, device="cuda"), pb.linspace(0, 1, 99, device="cuda")
    assert max(traffic.up + traffic.down) <= 40


def test_a_slice_compiles_once_wherever_it_starts(traffic):
    x = normal(9, 4)
    there = to_gpu(x)
    assert_close(from_gpu([there[n : n + 2, ::-3] for n in range(8)]), [x[n : n + 2, ::-3] for n in range(8)])
    assert len(traffic.programs) == 1


LAYERS = {
    "LSTM": (lambda: pb.nn.LSTM(4, 3, 2, dropout=0.2, bidirectional=True), 1),
    "GRU": (lambda: pb.nn.GRU(4, 3), 1),
    "attention": (lambda: pb.nn.MultiheadAttention(4, 2, dropout=0.2), 3),
    "convolution": (lambda: pb.nn.Sequential(pb.nn.Conv1d(3, 2, 2), pb.nn.BatchNorm1d(2), pb.nn.LayerNorm(3)), 1),
    "half": (lambda: pb.nn.Linear(4, 2).astype(pb.float16), 1),
}


@pytest.mark.parametrize(("layer", "count"), LAYERS.values(), ids=list(LAYERS))
def test_training_resumes_on_the_gpu(layer, count, transform, traffic, tmp_path):
    def start(device):
        model = layer().to_device(device)
        optimiser = pb.optim.AdamW(model, lr=0.01, eps=1e-2)
        parts = [model, optimiser, pb.optim.lr_scheduler.StepLR(optimiser, 1), pb.optim.GradScaler(4.0)]

        def step(x):
            with pb.autograd.record():
                loss = parts[3].scale(sum(pb.sin(y).sum() for y in tree.flatten(model(*[x] * count))[0]))
            loss.backward()
            pb.optim.clip_grad_norm_(model, 1.0)
            parts[3].step(optimiser), parts[3].update(), parts[2].step()

        run = transform(step) if device == "cuda" else step
        return parts, functools.partial(run, pb.asarray(normal(2, 3, 4), device=device))

    def train(device):
        pb.random.seed(0)
        parts, step = start(device)
        step()
        pb.save(tmp_path / device, [part.state_dict() for part in parts])
        parts, step = start(device)
        for part, state in zip(parts, pb.load(tmp_path / device), strict=True):
            part.load_state_dict(state)
        traffic.down[:] = [0]
        step()
        assert max(traffic.down) <= 2
        return pb.concatenate([x for part in parts for x in part.state_dict().values() if x.shape], None)

    assert_close(from_gpu(train("cuda")), train("cpu"), slack=10)


def test_the_checkers():
    scale = to_gpu(normal(3, dtype=float))
    f = lambda x: pb.sin(x * scale)
    pb.testing.check_grads(f, [scale])
    pb.testing.check_backward(f, [scale])
    pb.testing.check_forward(f, lambda x: np.sin(x * x), [scale])
    with pytest.raises(AssertionError, match="differences give"):
        pb.testing.check_grads(lambda x: f(x.detach()), [scale])


def test_a_graph_leaves_its_inputs_and_constants_on_the_gpu(traffic):
    graph, x = pb.graph.Graph(device="cuda"), normal(5)
    there = to_gpu(x)
    symbol = graph.input(there)
    results = graph.compile(pb.graph.grad((symbol * there * there).sum(), [symbol])).execute()
    assert max(traffic.down) == 0
    assert_close(from_gpu(results), x * x)


def test_debug_nans(transform, traffic):
    x = to_gpu(np.array([-1.0, 0, 4]))
    with pb.debug_nans():
        transform(pb.grad(lambda x: pb.sin(x[2:]).sum()))(x)
        assert max(traffic.down) == 1
        masked = transform(pb.grad(lambda x: pb.where(x > 0, pb.sqrt(x), 0).sum()))(x)
    assert_close(from_gpu(masked), np.array([0, 0, 0.25]))
    eye = pb.eye(3, device="cuda").tostype("csr")
    faults = {
        "sqrt produced a NaN": lambda x: eye @ pb.sin(pb.sqrt(x)),
        "the derivative of sqrt produced an infinity": pb.grad(lambda x: pb.sqrt(x + 1).sum()),
        "log produced a NaN": lambda x: pb.fori_loop(0, 2, lambda _, y: pb.log(y), abs(x) + 0.5),
    }
    for deed, f in faults.items():
        with pytest.raises(FloatingPointError, match=rf"debug_nans: {deed} .*test_fronts"), pb.debug_nans():
            transform(f)(x)
