import numpy as np
import pytest

import pullback as pb
from pullback import nn


class Run:
    """Its steps depend on weights, running statistics, moments, the schedule and the random state."""

    def __init__(self, seed, compiled, dtype):
        pb.random.seed(seed)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1))
        self.model, self.dtype, self.step = model.astype(dtype), dtype, compiled(self.step)
        self.optimizer = pb.optim.AdamW(self.model.parameters(), lr=0.01)
        self.schedule = pb.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.scaler = pb.optim.GradScaler(init_scale=4.0, growth_interval=2)
        self.parts = [self.model, self.optimizer, self.schedule, self.scaler]

    def step(self):
        x = pb.random.normal(size=(16, 3), dtype=self.dtype)
        with pb.autograd.record():
            loss = self.scaler.scale(nn.mse_loss(self.model(x), x[:, :1] * x[:, 1:2]))
        loss.backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()

    def state(self):
        return [*(part.state_dict() for part in self.parts), pb.random.get_state()]

    def bits_after(self, steps):
        for _ in range(steps):
            self.step()
        *dicts, random = self.state()
        return [np.asarray(x).tobytes() for x in (random, *(x for entries in dicts for x in entries.values()))]


@pytest.mark.parametrize("dtype", [pb.float32, pb.float16], ids=["float32", "float16"])
def test_a_resumed_run_continues_bit_for_bit(tmp_path, transform, dtype):
    first = Run(0, transform, dtype)
    halfway = first.bits_after(3)
    pb.save(tmp_path / "run", first.state())
    expected = first.bits_after(4)

    second = Run(1, transform, dtype)
    second.step()  # a step that is already compiled must see what is loaded
    *dicts, random = pb.load(tmp_path / "run")
    for part, entries in zip(second.parts, dicts, strict=True):
        part.load_state_dict(entries)
    pb.random.set_state(random)
    assert second.bits_after(4) == expected != halfway
