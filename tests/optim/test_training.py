"""Optimisers on their own terms, and whole training steps."""

import numpy as np
import pytest

import pullback as pb
from pullback import autograd, nn, optim
from pullback.optim import lr_scheduler

rng = np.random.default_rng(0)
IMAGES, LABELS = rng.standard_normal((6, 1, 4, 4)).astype(np.float32), rng.integers(0, 3, 6)


def backward(loss):
    with autograd.record():
        value = loss()
    value.backward()
    return value


class Run:
    def __init__(self, seed=0):
        pb.random.seed(seed)
        convolution = nn.Conv2d(1, 2, 3, padding=1, bias=False)
        layers = nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 3)
        self.model = nn.Sequential(convolution, *layers)
        self.optimizer = optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.parts, self.traces = (self.model, self.optimizer, self.scheduler), 0

    def on_tape(self, x, y):
        self.traces += 1
        loss = backward(lambda: nn.cross_entropy(self.model(x), y))
        optim.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.scheduler.step()
        return loss

    def by_grad(self, x, y):
        self.traces += 1
        loss, grads = pb.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(self.model.train())
        self.optimizer.step(optim.clip_grad_norm(grads, 0.5)[0])
        self.scheduler.step()
        return loss

    def state(self):
        return np.concatenate([x.numpy().ravel() for part in self.parts for x in part.state_dict().values()])


@pytest.mark.parametrize("method", ["on_tape", "by_grad"])
def test_a_whole_step_compiles_once_and_matches_the_eager_one(method):
    eager = Run()
    expected = [eager.on_tape(IMAGES, LABELS).item() for _ in range(5)]
    compiled = Run()
    step = pb.jit(getattr(compiled, method))
    np.testing.assert_allclose([step(IMAGES, LABELS).item() for _ in range(5)], expected, rtol=1e-4)
    np.testing.assert_allclose(compiled.state(), eager.state(), rtol=1e-3, atol=1e-5)
    assert (compiled.traces, compiled.model[1].num_batches_tracked) == (1, 5)


def test_a_resumed_run_continues_bit_for_bit():
    first = Run()
    first.on_tape(IMAGES, LABELS)
    saved, randomness = [part.state_dict() for part in first.parts], pb.random.get_state()
    expected = [first.on_tape(IMAGES, LABELS).item() for _ in range(2)]
    second = Run(seed=1)
    for part, state in zip(second.parts, saved, strict=True):
        part.load_state_dict(state)
    pb.random.set_state(randomness)
    assert [second.on_tape(IMAGES, LABELS).item() for _ in range(2)] == expected
    np.testing.assert_array_equal(second.state(), first.state())


def test_only_fresh_gradients_are_used_and_the_rate_can_change(transform):
    used, unused = pb.asarray([1.0, 2.0]), pb.asarray(3.0)
    optimizer = optim.SGD({"used": used, "unused": unused}, lr=0.25, weight_decay=1)
    step = transform(optimizer.step)
    for rate, expected in ((0.25, [0.5, 1.25]), (1, [-1, -1])):
        optimizer.lr = rate
        backward(used.sum)
        step()
        step()
        assert (used.tolist(), unused, used.fresh_grad) == (expected, 3, False)


def test_adam_first_moves_by_the_rate_and_momentum_builds_up():
    x, y = pb.zeros(2), pb.zeros(())
    optim.Adam([x], lr=0.1).step([np.array([1e3, -1e-3])])
    np.testing.assert_allclose(x, [-0.1, 0.1], rtol=2e-5)
    optimizer = optim.SGD([y], lr=1, momentum=0.5)
    for _ in range(3):
        optimizer.step([1.0])
    assert y == -(1 + 1.5 + 1.75)


def test_micro_batches_add_up(transform):
    w = pb.zeros(())
    w.attach_grad("add")
    optimizer = optim.SGD([w], lr=1)
    accumulate = transform(lambda x: backward(lambda: w * x))
    for expected in (-3, -6):
        accumulate(1.0), accumulate(2.0)
        optimizer.step()
        optimizer.zero_grad()
        assert w == expected


def test_master_weights_keep_small_steps_and_yield_to_assignment():
    w = pb.ones(2, np.float16)
    optimizer = optim.SGD([w], lr=2.0**-14)
    w[1] = 0.5
    for _ in range(16):
        optimizer.step([np.ones(2)])
    assert (w.dtype, w.tolist()) == (np.float16, [1 - 2.0**-10, 0.5 - 2.0**-10])


def test_loss_scaling_saves_small_gradients_and_skips_overflows(transform):
    w = pb.ones((), np.float16)
    optimizer, scaler = optim.SGD([w], lr=2.0**24), optim.GradScaler(2.0**14, growth_interval=2)

    @transform
    def step():
        backward(lambda: scaler.scale(w * 2.0**-14 * 2.0**-14))  # the gradient is below the least float16
        scaler.step(optimizer)
        scaler.update()

    history = [step() or (16 * w.item(), np.log2(scaler.get_scale().item())) for _ in range(6)]
    assert history == [(15, 14), (14, 15), (13, 15), (12, 16), (12, 15), (11, 15)]
    assert optimizer.state_dict()["state.0.step"] == 5


def test_clipping():
    grads, norm = optim.clip_grad_norm({"a": np.float32([3e30]), "b": np.float32([[-4e30]])}, 1)
    np.testing.assert_allclose([norm.item(), grads["a"].item(), grads["b"].item()], [5e30, 0.6, -0.8], rtol=1e-6)
    same, largest = optim.clip_grad_norm([np.array([1.0, -2.0]), np.zeros(0)], np.inf, np.inf)
    assert (same[0].tolist(), largest) == ([1, -2], 2)
    w = nn.Parameter([1.0, -5.0])
    backward(lambda: w @ w)
    optim.clip_grad_value_([w], 3)
    assert w.grad.tolist() == [2, -3]


W = pb.zeros(2)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: optim.SGD([]), ValueError, "at least one"),
        (lambda: optim.SGD([W, W]), ValueError, "none twice"),
        (lambda: optim.SGD([np.zeros(2)]), TypeError, "not ndarray"),
        (lambda: optim.SGD([W], lr=-1), ValueError, "lr=-1"),
        (lambda: optim.SGD([W], nesterov=True), ValueError, "needs a momentum"),
        (lambda: optim.Adam([W], betas=(0.9, 1)), ValueError, "betas"),
        (lambda: optim.Adam([{"params": [W], "rate": 1}]), TypeError, "no option 'rate'"),
        (lambda: optim.SGD([W]).step([W, W]), ValueError, "2 gradients for 1"),
        (lambda: optim.SGD([W]).step([1.0]), ValueError, "but its gradient"),
        (lambda: optim.SGD([W]).param_groups[0].__setitem__("momentum", 1), TypeError, "cannot change"),
        (lambda: optim.Adam([W]).load_state_dict(optim.SGD([W]).state_dict()), ValueError, "exp_avg' is missing"),
        (lambda: lr_scheduler.StepLR(optim.SGD([W]), 0), ValueError, "must be positive"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message + r".*test_training\.py"):
        call()
