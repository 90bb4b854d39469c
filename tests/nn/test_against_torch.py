"""Layers and optimisers against PyTorch's, where that is installed: names, first values, results and gradients."""

import numpy as np
import optree
import pytest
from scipy import stats

import pullback as pb
from pullback import autograd, nn, optim

torch = pytest.importorskip("torch")

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape)


def close(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-9, atol=1e-11)


def to_torch(nested):
    def convert(x):
        return torch.tensor(x) if isinstance(x, np.ndarray) else x

    return optree.tree_map(convert, nested)


def case(name, arguments, options, *inputs, **named):
    return pytest.param(name, arguments, options, inputs, named, id=name)


PADDED = np.array([[False, False, True, True], [False] * 4])
LABELS = np.array([2, -100, 0, 2])
LAYERS = [
    case("Linear", (3, 4), {}, normal(2, 5, 3)),
    case("Conv1d", (2, 4, 3), {"padding": "same", "bias": False}, normal(2, 7)),
    case("Conv2d", (4, 6, (3, 2), 2, 1), {"groups": 2}, normal(2, 4, 6, 5)),
    case("ConvTranspose2d", (2, 3, 3, 2, 1, 1), {}, normal(2, 2, 3, 4)),
    case("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, normal(2, 2, 6, 5).round()),
    case("AvgPool2d", (2,), {}, normal(2, 5, 4)),
    case("Embedding", (5, 3, -1), {}, np.array([[0, 4, 0], [2, 1, 4]])),
    case("LayerNorm", ((3, 4),), {}, normal(2, 3, 4)),
    case("RMSNorm", (4,), {}, normal(2, 3, 4)),
    case("BatchNorm1d", (3,), {"momentum": None, "affine": False}, normal(5, 3)),
    case("BatchNorm2d", (3,), {}, normal(2, 3, 4, 2)),
    case("BatchNorm2d", (3,), {"track_running_stats": False}, normal(2, 3, 4, 2)),
    case("LSTM", (3, 4, 2), {"bidirectional": True, "batch_first": True}, normal(2, 5, 3), tuple(normal(2, 4, 2, 4))),
    case("LSTM", (3, 4), {"bias": False}, normal(5, 3)),
    case("GRU", (3, 4, 2), {}, normal(5, 2, 3), normal(2, 2, 4)),
    case("MultiheadAttention", (6, 2), {}, normal(3, 2, 6), *normal(2, 4, 2, 6), PADDED, attn_mask=np.eye(3, 4) > 0),
    case("MultiheadAttention", (6, 3), {"batch_first": True}, *normal(3, 2, 4, 6), attn_mask=normal(6, 4, 4)),
    case("MultiheadAttention", (4, 2), {"kdim": 3, "bias": False}, normal(2, 4), normal(5, 3), normal(5, 4)),
    case("GELU", ("tanh",), {}, normal(5)),
    case("Flatten", (), {}, normal(2, 3, 4)),
    case("MSELoss", (), {"reduction": "sum"}, normal(4, 3), normal(4, 3)),
    case("BCEWithLogitsLoss", (normal(3),), {"pos_weight": normal(3)}, 30 * normal(4, 3), rng.random((4, 3))),
    case("CrossEntropyLoss", (), {}, 100 * normal(4, 3), LABELS),
    case("CrossEntropyLoss", (rng.random(3),), {"label_smoothing": 0.1}, normal(4, 3), LABELS),
    case("CrossEntropyLoss", (), {"reduction": "none"}, normal(2, 3, 2), LABELS.reshape(2, 2)),
    case("CrossEntropyLoss", (rng.random(3),), {"label_smoothing": 0.1}, normal(4, 3), rng.random((4, 3))),
]


@pytest.mark.parametrize(("name", "arguments", "options", "inputs", "named"), LAYERS)
def test_layer(name, arguments, options, inputs, named, transform):
    theirs = getattr(torch.nn, name)(*to_torch(arguments), **to_torch(options)).double()
    ours = getattr(nn, name)(
        *arguments, **options, **({"dtype": float} if theirs.state_dict() and "Loss" not in name else {})
    )
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.copy_(to_torch(normal(*parameter.shape) / 2))
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    (x, *rest), (first, *others) = inputs, to_torch(inputs)
    x = nn.Parameter(x) if x.dtype.kind == "f" else x
    first.requires_grad_(first.is_floating_point())

    @transform
    def run():
        with autograd.record():
            outputs = optree.tree_leaves(ours(x, *rest, **named))
            loss = sum(pb.sin(y).sum() for y in outputs)
        loss.backward()
        return outputs

    for mode in (True, False) if "Batch" in name else (True,):
        ours.train(mode)
        theirs.train(mode).zero_grad()
        first.grad = None
        expected = optree.tree_leaves(theirs(first, *others, **to_torch(named)))
        sum(y.sin().sum() for y in expected).backward()
        for y, z in zip(run(), expected, strict=True):
            close(y, z)
        for a, b in zip([x, *ours.parameters()], [first, *theirs.parameters()], strict=True):
            if b.requires_grad:
                close(a.grad, b.grad)
        for key, value in theirs.state_dict().items():
            close(ours.state_dict()[key], value)


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"attn_mask": np.tri(3, 4, -1) > 0}, {"attn_mask": np.where(np.tri(3, 4, -1), 1.0, -np.inf)}],
)
def test_attention_with_shared_heads_and_a_query_that_sees_nothing(options):
    arrays, options = (normal(4, 3, 5), normal(2, 4, 5), normal(2, 4, 6)), {**options, "enable_gqa": True}
    tensors = [x.requires_grad_() for x in to_torch(arrays)]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, **to_torch(options))
    expected.sum().backward()
    y, pullback = pb.vjp(lambda *qkv: nn.scaled_dot_product_attention(*qkv, **options), *arrays)
    for ours, theirs in zip([y, *pullback(pb.ones_like(y))], [expected, *(x.grad for x in tensors)], strict=True):
        close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Linear", (20, 300)),
        ("Conv2d", (4, 200, 3)),
        ("ConvTranspose2d", (4, 200, 3)),
        ("Embedding", (50, 40)),
        ("LSTM", (9, 40)),
        ("MultiheadAttention", (40, 2)),
        ("BatchNorm2d", (40,)),
    ],
)
def test_initial_values(name, arguments):
    pb.random.seed(0)
    torch.manual_seed(0)
    ours = getattr(nn, name)(*arguments).state_dict()
    for key, value in getattr(torch.nn, name)(*arguments).state_dict().items():
        assert ours[key].dtype == value.numpy().dtype
        assert not value.ndim or stats.ks_2samp(ours[key].numpy().ravel(), value.ravel()).pvalue > 1e-4


def warm_up_then_cosine(lr, optimizer):
    return lr.SequentialLR(
        optimizer, [lr.LinearLR(optimizer, 0.1, total_iters=2), lr.CosineAnnealingLR(optimizer, 5)], [3]
    )


@pytest.mark.parametrize(
    ("name", "options", "schedule"),
    [
        ("SGD", {}, lambda lr, o: lr.StepLR(o, 2)),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, lambda lr, o: lr.MultiStepLR(o, [1, 4])),
        ("SGD", {"momentum": 0.9, "nesterov": True}, lambda lr, o: lr.ExponentialLR(o, 0.9)),
        ("Adam", {"weight_decay": 0.1, "eps": 0.01}, lambda lr, o: lr.LambdaLR(o, lambda t: 1 / (1 + t))),
        ("AdamW", {"betas": (0.5, 0.8)}, warm_up_then_cosine),
    ],
)
def test_optimiser_with_groups_a_schedule_and_clipping(name, options, schedule, transform):
    start = normal(3, 2), normal(2)
    ours, theirs = [nn.Parameter(x) for x in start], [x.requires_grad_() for x in to_torch(start)]

    def trainer(library, parameters, clip, backward):
        optimizer = getattr(library, name)(
            [{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.3}], lr=0.1, **options
        )
        scheduler = schedule(library.lr_scheduler, optimizer)

        def step():
            optimizer.zero_grad()
            backward(lambda: ((parameters[0] @ parameters[1] - 1) ** 2).sum())
            norm = clip(parameters, 2.0)
            optimizer.step()
            scheduler.step()
            return norm

        return step

    def on_tape(loss):
        with autograd.record():
            loss().backward()

    our_step = transform(trainer(optim, ours, optim.clip_grad_norm_, on_tape))
    their_step = trainer(torch.optim, theirs, torch.nn.utils.clip_grad_norm_, lambda loss: loss().backward())
    for _ in range(7):
        for a, b in zip([our_step(), *ours], [their_step(), *theirs], strict=True):
            close(a, b)
