import re
import runpy
from pathlib import Path

import numpy as np

example = runpy.run_path(Path(__file__).parents[2] / "examples" / "molecules.py")


def test_it_keeps_the_energy_and_recovers_the_potential(tmp_path, capsys):
    example["main"](["--side", "4", "--plot", str(tmp_path / "atoms.png")])
    printed = capsys.readouterr().out
    drift, gradient = map(float, re.findall(r"by ([-+.e\d]+)", printed))
    assert drift < 1e-3
    assert gradient < 1e-6
    np.testing.assert_allclose(np.array(re.findall(r"to (\S+),", printed), float), example["TRUTH"], 0.02)
    assert (tmp_path / "atoms.png").read_bytes().startswith(b"\x89PNG")
