"""Layers and optimisers against PyTorch's, where that is installed: names, first values, results and gradients."""

import functools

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
    case("Conv3d", (2, 3, 3, (1, 2, 1), 1), {}, normal(2, 2, 3, 4, 4)),
    case("GroupNorm", (2, 6), {}, normal(2, 6, 3, 2)),
    case("LSTMCell", (3, 4), {}, normal(2, 3), tuple(normal(2, 2, 4))),
    case("Upsample", (), {"scale_factor": 2, "mode": "bilinear"}, normal(2, 2, 3, 4)),
]
ENCODER = {"dim_feedforward": 5, "dropout": 0.0}
COMPOSED_LAYERS = [
    # Only eager: NVRTC 13.5 crashes while it assembles this one's kernel for sm_80 or sm_90.
    case("Conv3d", (2, 4, (2, 3, 1), (1, 2, 1), 1), {"groups": 2}, normal(2, 2, 3, 4, 2)),
    case("Conv3d", (2, 3, 3), {"padding": "same", "dilation": (1, 2, 1)}, normal(2, 3, 4, 3)),
    case("BatchNorm3d", (2,), {}, normal(2, 2, 3, 1, 2)),
    case("GroupNorm", (1, 4), {"affine": False}, normal(3, 4)),
    case("LSTMCell", (3, 4, False), {}, normal(3)),
    case("GRUCell", (3, 4), {}, normal(2, 3), normal(2, 4)),
    case("RNNCell", (3, 4), {}, normal(2, 3), normal(2, 4)),
    case("RNNCell", (3, 4, True, "relu"), {}, normal(3)),
    case("TransformerEncoderLayer", (6, 2), ENCODER, normal(4, 2, 6), np.eye(4) > 0, PADDED),
    case("TransformerEncoderLayer", (6, 3, 5, 0.0, "gelu", 0.1, True, True, False), {}, normal(2, 4, 6)),
    case("ELU", (0.5,), {}, np.array([-2.0, 0, 1, 800])),
    case("L1Loss", (), {}, normal(4, 3).round(), normal(4, 3).round()),
    case("HuberLoss", ("none", 0.5), {}, normal(4, 3), normal(4, 3)),
    case("SmoothL1Loss", (), {"beta": 2.0}, 2 * normal(4, 3), normal(4, 3)),
    case("SmoothL1Loss", (), {"beta": 0.0, "reduction": "sum"}, normal(4, 3), normal(4, 3)),
    case("NLLLoss", (rng.random(3),), {}, normal(4, 3), LABELS),
    case("NLLLoss", (), {"reduction": "none"}, normal(2, 3, 2), LABELS.reshape(2, 2)),
    case("NLLLoss", (), {}, normal(3), np.array(2)),
    case("KLDivLoss", (), {"reduction": "batchmean"}, normal(4, 3), rng.random((4, 3)) * np.tri(4, 3)),
    case("KLDivLoss", (), {"reduction": "sum", "log_target": True}, normal(4, 3), normal(4, 3)),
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


@pytest.mark.parametrize(("name", "arguments", "options", "inputs", "named"), COMPOSED_LAYERS)
def test_layer_made_of_those(name, arguments, options, inputs, named):
    test_layer(name, arguments, options, inputs, named, lambda f: f)


def check_function(ours, theirs, x, transform=lambda f: f):
    tensor = torch.tensor(x, requires_grad=True)
    expected = theirs(tensor)
    expected.sin().sum().backward()
    y, gradient = transform(lambda x: (ours(x), pb.grad(lambda x: pb.sin(ours(x)).sum())(x)))(x)
    close(y, expected)
    close(gradient, tensor.grad)


def test_transformer_encoder():
    ours, theirs = (
        library.TransformerEncoder(library.TransformerEncoderLayer(4, 2, **ENCODER), 2, library.LayerNorm(4), False)
        for library in (nn, torch.nn)
    )
    assert list(ours.state_dict()) == list(theirs.state_dict())
    state = {name: normal(*x.shape) for name, x in ours.state_dict().items()}
    ours, theirs = ours.astype(float), theirs.double()
    ours.load_state_dict(state)
    theirs.load_state_dict(to_torch(state))
    later = to_torch(np.tri(3) == 0)
    check_function(lambda x: ours(x, is_causal=True), lambda x: theirs(x, later), normal(3, 2, 4))


@pytest.mark.parametrize(
    ("mode", "lengths", "corners"),
    [(mode, (5, 4), None) for mode in ("nearest", "nearest-exact", "area")]
    + [
        (mode, lengths, corners)
        for mode, lengths in {"linear": (7,), "bilinear": (5, 4), "bicubic": (5, 4), "trilinear": (3, 4, 2)}.items()
        for corners in (False, True)
    ],
)
def test_interpolate(mode, lengths, corners):
    sizes = [{"size": 1}, {"size": (9, 3, 2)[: len(lengths)]}, {"scale_factor": 1.7, "recompute_scale_factor": True}]
    for how in sizes + [{"scale_factor": factor} for factor in (2, 0.6, 1.7)]:
        options = {"mode": mode, "align_corners": corners, **how}
        ours, theirs = (functools.partial(f.interpolate, **options) for f in (nn, torch.nn.functional))
        check_function(ours, theirs, normal(2, 2, *lengths))


def check_ctc(shape, targets, durations, counts, transform=lambda f: f, **options):
    """Through `log_softmax`, since PyTorch's gradient is right only there."""
    rest = [np.array(x, int) for x in (targets, durations, counts)]
    loss = transform(nn.CTCLoss(**options))
    theirs = lambda x: torch.nn.CTCLoss(**options)(x.log_softmax(-1), *to_torch(rest))
    check_function(lambda x: loss(nn.log_softmax(x), *rest), theirs, normal(*shape))


def test_ctc_loss():
    check_ctc((6, 3, 4), [[1, 1, 2], [3, -1, -1], [0, 0, 0]], [6, 4, 2], [3, 1, 0])
    check_ctc((5, 4), [0, 2, 2], 5, 3, blank=3, reduction="none")
    check_ctc((4, 2, 3), [1, 1, 1, 2], [4, 3], [3, 1], zero_infinity=True, reduction="none")
    check_ctc((6, 3, 4), [1, 1, 2, 3, 2], [6, 4, 5], [3, 0, 2], pb.jit, reduction="sum")


@pytest.mark.parametrize("arguments", [(2,), (3, 0), (1, 1, False), (0,)])
def test_topk(arguments):
    x = normal(4, 5)
    check_function(lambda x: pb.topk(x, *arguments).values, lambda x: x.topk(*arguments).values, x)
    x[1, 2] = np.nan
    close(pb.topk(x, *arguments).indices, to_torch(x).topk(*arguments).indices)


@pytest.mark.parametrize("arguments", [(), (1, 0), (3, -1, 1.5)])
def test_normalize(arguments):
    ours, theirs = (lambda x, f=f: f.normalize(x, *arguments) for f in (nn, torch.nn.functional))
    check_function(ours, theirs, normal(4, 3))


def test_a_tensor_is_an_operand_and_an_index():
    x, labels = pb.asarray([2, 0, 1]), torch.tensor([2, 1, 1])
    assert (x == labels).tolist() == (labels == x).tolist() == [True, False, True]
    assert ((x != labels).sum(), (x * labels).tolist()) == (1, [4, 0, 1])
    assert [x[key].tolist() for key in (labels, labels[:1], labels[0], labels == 1)] == [[1, 0, 0], [1], 1, [0, 1]]


@pytest.mark.parametrize("classes", [-1, 5])
def test_one_hot(classes):
    labels = np.array([[0, 2], [3, 2]])
    expected = torch.nn.functional.one_hot(to_torch(labels), classes)
    np.testing.assert_array_equal(nn.one_hot(labels, classes).numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 3)),
        ("trunc_normal_", (0.5, 2)),
        ("trunc_normal_", (0, 1, 1, 2.5)),
        ("constant_", (0.3,)),
        ("zeros_", ()),
        ("ones_", ()),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (5**0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (2,)),
    ],
)
def test_init(name, arguments):
    pb.random.seed(0)
    torch.manual_seed(0)
    weight = nn.Conv2d(20, 60, 3).weight
    assert getattr(nn.init, name)(weight, *arguments) is weight
    assert (weight.dtype, weight.grad.shape) == (np.float32, weight.shape)
    theirs = getattr(torch.nn.init, name)(torch.empty(weight.shape), *arguments)
    assert stats.ks_2samp(weight.numpy().ravel(), theirs.ravel()).pvalue > 1e-4


def test_compiled_code_takes_the_tensors_of_a_data_loader():
    inputs, labels = normal(6, 3).astype(np.float32), np.arange(6) % 2
    data = torch.utils.data.TensorDataset(*to_torch((inputs, labels)))
    model = nn.Linear(3, 2)
    loss = lambda batch: nn.cross_entropy(model(batch[0]), batch[1])
    compiled = pb.jit(loss)
    for n, batch in enumerate(torch.utils.data.DataLoader(data, batch_size=2)):
        rows = slice(2 * n, 2 * n + 2)
        np.testing.assert_allclose(compiled(batch), loss([inputs[rows], labels[rows]]), rtol=1e-5)
    np.testing.assert_allclose(pb.vmap(pb.grad(pb.sum))(batch[0]), 1)
    with pytest.raises(TypeError, match=r"from_dlpack\(x.detach"):
        compiled([batch[0].requires_grad_(), batch[1]])


def test_a_tensor_that_numpy_cannot_read_is_refused_as_an_operand():
    with pytest.raises(TypeError, match=r"from_dlpack\(x.detach"):
        pb.ones(2) * torch.ones(2, requires_grad=True)


def test_a_lost_write_to_a_tensor_warns():
    def clear(x):
        x[0] = 0

    with pytest.warns(pb.SurpriseWarning, match="tensor, which keeps its old values"):
        pb.jit(clear)(torch.ones(2))


def test_compiled_code_neither_writes_nor_keeps_a_tensor():
    @pb.jit
    def bump(x, y):
        x += 1
        return x, y

    for _ in range(3):
        x, y = torch.zeros(5000), torch.zeros(5000)
        bumped, same = bump(x, y)
        y += 1
        assert (x.sum(), bumped.sum(), same.sum()) == (0, 5000, 0)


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
        ("LSTMCell", (9, 40)),
        ("Conv3d", (4, 200, 2)),
        ("TransformerEncoderLayer", (40, 2, 60)),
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
        ("RMSprop", {"centered": True, "weight_decay": 0.1}, lambda lr, o: lr.OneCycleLR(o, [0.1, 0.2], 9)),
        ("Adam", {}, lambda lr, o: lr.OneCycleLR(o, 0.5, epochs=2, steps_per_epoch=4, three_phase=True)),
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


@pytest.mark.parametrize(
    ("name", "cycle"),
    [
        ("SGD", {"anneal_strategy": "linear", "max_momentum": [0.9, 0.99]}),
        ("SGD", {"pct_start": 0.0}),
        ("RMSprop", {"cycle_momentum": False, "pct_start": 0.5, "div_factor": 3, "final_div_factor": 2}),
    ],
)
def test_one_cycle(name, cycle):
    schedule = lambda lr, optimizer: lr.OneCycleLR(optimizer, 0.2, 8, **cycle)
    test_optimiser_with_groups_a_schedule_and_clipping(name, {}, schedule, lambda f: f)


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1, "cooldown": 2, "min_lr": 1e-3},
        {"patience": 0, "mode": "max", "factor": 0.5, "threshold": 0.3, "threshold_mode": "abs", "eps": 1e-3},
    ],
)
def test_reduce_on_plateau(options, transform):
    ours = optim.lr_scheduler.ReduceLROnPlateau(optim.SGD([pb.ones(1)], 1.0), **options)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([torch.ones(1)], 1.0), **options)
    step = transform(ours.step)
    for metric in [3, 2, 1.9999, 2.5, np.nan, 1, 3.2, 3.4, *np.linspace(0.5, 4, 14)]:
        step(float(metric))
        theirs.step(metric)
        assert ours.get_last_lr()[0].item() == pytest.approx(theirs.get_last_lr()[0])
        assert all(x == theirs.state_dict()[name] for name, x in ours.state_dict().items())
