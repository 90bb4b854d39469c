import re
import runpy
from pathlib import Path

import numpy as np
import pytest

main = runpy.run_path(Path(__file__).parents[2] / "examples" / "sparse_logistic.py")["main"]


def write(path, count, seed):
    """One feature decides each label, among some that are noise."""
    random, lines = np.random.default_rng(seed), ["# a comment", ""]
    for label in random.choice([-1, 1], count):
        features = [*random.integers(10, 10**6, random.integers(8)), random.integers(5) + 5 * (label > 0)]
        lines.append(" ".join([f"{label:+}", *(f"{feature}:0.5" for feature in features)]))
    path.write_text("\n".join(lines))
    return str(path)


def test_it_learns_which_features_matter(tmp_path, capsys):
    main([write(tmp_path / "train", 640, 0), write(tmp_path / "test", 200, 1), "--epochs", "3"])
    printed = capsys.readouterr().out
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert np.log(2) > losses[0] > losses[1] > losses[2]
    assert "test accuracy: 100.00% of 200 examples" in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2:1\n0 3", "line 2 is not a label"),
        ("1 -2:1", "line 1 has a feature outside"),
        ("1 2:nan", "not finite"),
        ("", "no examples"),
        ("1 2:1\n1 3:1", "two different labels"),
        (None, "No such file"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    if text is not None:
        (tmp_path / "data").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "data")])
