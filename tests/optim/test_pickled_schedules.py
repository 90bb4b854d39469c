"""A schedule continues from its pickle."""

import pickle

import pytest

import pullback as pb
from pullback.optim import SGD, lr_scheduler


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        ("StepLR", (2, 0.5), [0.5, 0.5, 0.25]),
        ("ExponentialLR", (0.5,), [0.25, 0.125, 0.0625]),
        ("MultiStepLR", ([3], 0.5), [1, 0.5, 0.5]),
        ("LinearLR", (0.25, 1.0, 3), [0.75, 1, 1]),
    ],
)
def test_a_schedule_continues(name, options, rates):
    schedule = getattr(lr_scheduler, name)(SGD([pb.ones(1)], lr=1.0), *options)
    schedule.step()
    schedule = pickle.loads(pickle.dumps(schedule))
    step = pb.jit(schedule.step)
    for rate in rates:
        step()
        assert schedule.get_last_lr()[0].item() == pytest.approx(rate)


def training(schedule_for):
    x = pb.asarray([1.0, -2.0])
    optimizer = pb.optim.RMSprop([x], lr=0.5)
    return x, optimizer, schedule_for(optimizer)


def train(x, optimizer, schedule):
    optimizer.step([2 * x])
    schedule.step(*[(x * x).sum()] * isinstance(schedule, lr_scheduler.ReduceLROnPlateau))


@pytest.mark.parametrize(
    "schedule_for",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.5, 8),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, 2, cooldown=1),
    ],
)
def test_a_schedule_with_more_state_continues_from_a_pickle_or_a_file(schedule_for, tmp_path):
    parts, loaded = training(schedule_for), training(schedule_for)
    for _ in range(3):
        train(*parts)
    unpickled = pickle.loads(pickle.dumps(parts))
    pb.save(tmp_path / "state", [parts[0], parts[1].state_dict(), parts[2].state_dict()])
    loaded[0][...], *states = pb.load(tmp_path / "state")
    for part, state in zip(loaded[1:], states, strict=True):
        part.load_state_dict(state)
    compiled = pb.jit(lambda: train(*unpickled))
    for _ in range(5):
        train(*parts), train(*loaded), compiled()
        assert parts[0].tolist() == loaded[0].tolist() == pytest.approx(unpickled[0].tolist())
    assert parts[1].lr < 0.5


def test_one_cycle_reaches_a_step_that_was_compiled_before_it_and_then_ends():
    x = pb.zeros(())
    optimizer = SGD([x], lr=0.0, momentum=0.5)
    step = pb.jit(lambda: optimizer.step([pb.ones(())]))
    step(), step()
    schedule = lr_scheduler.OneCycleLR(optimizer, 25.0, 10, max_momentum=0.9)
    step()
    assert x.item() == pytest.approx(-(0.9 * 1.5 + 1))
    advance = pb.jit(schedule.step)
    for _ in range(10):
        advance()
    for one_more in (advance, schedule.step):
        with pytest.raises(ValueError, match="more than total_steps"):
            one_more()
