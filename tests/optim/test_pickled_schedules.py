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


@pytest.mark.parametrize(
    ("pct_start", "rates"),
    [(1.0, [1, 2, 3, 4]), (0.5, [1, 4, 2.25, 0.5, 0.5]), (0.25, [1, 4 - 3.5 / 3, 4 - 7 / 3, 0.5, 0.5])],
)
def test_the_ends_of_one_cycles_phases(pct_start, rates):
    optimizer = SGD([pb.ones(1)])
    options = {"anneal_strategy": "linear", "div_factor": 4, "final_div_factor": 2}
    schedule = lr_scheduler.OneCycleLR(optimizer, 4.0, 4, pct_start=pct_start, **options)
    found = [optimizer.lr.item()]
    for _ in rates[1:]:
        schedule.step()
        found.append(optimizer.lr.item())
    assert found == pytest.approx(rates)


def test_one_cycle_may_start_from_no_momentum():
    x = pb.zeros(())
    optimizer = SGD([x])
    schedule = lr_scheduler.OneCycleLR(optimizer, 25.0, 4, pct_start=0.5, base_momentum=0.5, max_momentum=0)
    for _ in range(2):
        optimizer.step([pb.ones(())])
        schedule.step()
    assert x.item() == pytest.approx(-1 - 25 * 1.5)


def test_cycles_in_sequence_must_agree_on_the_initial_rate():
    optimizer = SGD([pb.ones(1)])
    cycles = [lr_scheduler.OneCycleLR(optimizer, peak, 4, cycle_momentum=False) for peak in (1.0, 0.1)]
    with pytest.raises(ValueError, match="share an initial rate"):
        lr_scheduler.SequentialLR(optimizer, cycles, [4])
