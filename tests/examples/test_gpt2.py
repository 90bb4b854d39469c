import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

import pullback as pb

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / "gpt2.py"))
LETTERS = "abcdefghijklm"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model as transformers saves it, with a token for each letter."""
    path = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(LETTERS), "n_positions": 24, "n_embd": 16, "n_layer": 2, "n_head": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(path)
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def worst_errors(folder, tokens):
    """Of the logits and of any parameter's gradient, relative to that array's largest element."""
    theirs, ours = transformers.GPT2LMHeadModel.from_pretrained(folder).eval(), example.load_model(folder).eval()
    result = theirs(torch.tensor(tokens), labels=torch.tensor(tokens))
    result.loss.backward()
    expected = {name: x.grad for name, x in theirs.transformer.named_parameters()}
    relative = lambda x, y: np.abs(np.asarray(x) - y.detach().numpy()).max() / y.abs().max().item()
    errors = {}
    for mode, compiled in {"eager": lambda f: f, "compiled": pb.jit}.items():
        gradients = compiled(pb.grad(example.GPT2.loss))(ours, pb.asarray(tokens)).state_dict()
        assert gradients.keys() == expected.keys()
        errors[f"{mode} logits"] = relative(compiled(ours)(pb.asarray(tokens)), result.logits)
        errors[f"{mode} gradients"] = np.max([relative(gradients[name], x) for name, x in expected.items()])
    print(*(f"\n{name}: {error:.1e}" for name, error in errors.items()))
    return np.array(list(errors.values()))


def test_a_tiny_model_matches_transformers(folder):
    assert worst_errors(folder, np.random.default_rng(0).integers(0, len(LETTERS), (3, 11))).max() < 1e-4


@pytest.mark.download
def test_distilgpt2_matches_transformers():
    published = Path(example.snapshot_download("distilbert/distilgpt2", allow_patterns=example.FILES))
    text = Path(__file__).parents[2].joinpath("LICENSE").read_text()
    tokens = Tokenizer.from_file(str(published / "tokenizer.json")).encode(text).ids
    assert worst_errors(published, np.reshape(tokens[:128], (2, 64))).max() < 1e-3


def test_it_learns_a_text_and_samples_from_it(folder, tmp_path, capsys):
    text, weights = tmp_path / "text.txt", tmp_path / "tuned.safetensors"
    text.write_text(LETTERS * 20)
    options = {"--model": folder, "--steps": 150, "--length": 20, "--rate": 0.02, "--save": weights}
    example.main([str(text), *(f"{name}={value}" for name, value in options.items())])
    output = capsys.readouterr()
    assert output.out.split()[-1] == (LETTERS * 2)[:20]
    assert "150/150" in output.err
    assert pb.load(weights).keys() == example.load_model(folder).state_dict().keys()


def test_a_training_step_uses_dropout(folder):
    step, tokens = example.training_step(example.load_model(folder), 0.0), pb.arange(12).reshape(2, 6)
    pb.random.seed(0)
    assert step(tokens) != step(tokens)


def test_bad_input_gets_a_message(folder, tmp_path):
    text = tmp_path / "text.txt"
    with pytest.raises(SystemExit, match=r"cannot read.*text\.txt"):
        example.main([str(text), f"--model={folder}"])
    text.write_text("abc")
    with pytest.raises(SystemExit, match=r"--length from 2 to .*\(2\)"):
        example.main([str(text), f"--model={folder}"])


def test_a_place_that_cannot_be_saved_to_is_refused_before_the_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        example.main(["text.txt", f"--save={tmp_path / 'missing' / 'weights'}"])
    assert "--save must name a file" in capsys.readouterr().err
