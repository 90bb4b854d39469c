import re
from pathlib import Path

import pytest

from jobs import run_job


def test_it_reaches_98_percent_alone_and_on_two_ranks(tmp_path):
    losses = []
    for ranks in (0, 2):
        plot = tmp_path / f"{ranks}.png"
        result = run_job(ranks, Path(__file__).parents[2] / "examples" / "digits.py", "--plot", plot)
        assert result.returncode == 0, result.stderr
        ((loss, accuracy),) = re.findall(r"last loss ([\d.]+), held-out accuracy ([\d.]+)%", result.stdout)
        assert float(accuracy) >= 98
        assert "15/15" in result.stderr
        assert plot.read_bytes().startswith(b"\x89PNG")
        losses.append(float(loss))
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)
