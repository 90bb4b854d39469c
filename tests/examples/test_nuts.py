import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import pullback as pb

example = runpy.run_path(Path(__file__).parents[2] / "examples" / "nuts.py")


@pytest.mark.on_cpu  # 60,000 draws are too many for the emulator
def test_the_draws_follow_the_exact_posterior(tmp_path, capsys):
    example["main"](["--draws", "20000", "--plot", str(tmp_path / "draws.png")])
    rows = re.findall(r"(\S+) \+- (\S+), and exactly (\S+)", capsys.readouterr().out)
    means, errors, exact = np.array(rows, float).T
    assert (errors < [0.04, 0.02]).all()  # so the chain mixes
    assert (abs(means - exact) < 4 * errors).all()
    assert (tmp_path / "draws.png").read_bytes().startswith(b"\x89PNG")

    pb.random.seed(1)
    spreads = np.asarray(example["sample"](example["log_density"], np.zeros(10), 20000))[:, 1]
    grid, density, _ = example["exact"]()
    below = np.searchsorted(np.sort(spreads), grid) / len(spreads)
    np.testing.assert_allclose(below, density.cumsum() / density.sum(), atol=0.025)
