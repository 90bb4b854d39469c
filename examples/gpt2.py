"""Fine-tunes a published GPT-2 on a text file, and then samples from it.

The modules have the names and layouts of the published weights, so the file loads as it is.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import trange

import pullback as pb
from pullback import nn

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Projection(nn.Module):
    """`nn.Linear` with its weight transposed."""

    def __init__(self, inputs, outputs):
        self.weight, self.bias = pb.zeros((inputs, outputs), pb.float32), pb.zeros(outputs, pb.float32)

    def forward(self, x):
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, width, heads, dropout):
        self.c_attn, self.c_proj = Projection(width, 3 * width), Projection(width, width)
        self.heads, self.dropout = heads, dropout

    def forward(self, x):
        parts = pb.split(self.c_attn(x), 3, axis=-1)
        query, key, value = (part.reshape(*x.shape[:-1], self.heads, -1).swapaxes(-2, -3) for part in parts)
        y = nn.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout * self.training, is_causal=True)
        return self.c_proj(y.swapaxes(-2, -3).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, config):
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.ln_1, self.ln_2 = nn.LayerNorm(width, epsilon), nn.LayerNorm(width, epsilon)
        self.attn = Attention(width, config["n_head"], config["attn_pdrop"])
        self.mlp = nn.Sequential(
            {"c_fc": Projection(width, 4 * width), "act": nn.GELU("tanh"), "c_proj": Projection(4 * width, width)}
        )
        self.drop = nn.Dropout(config["resid_pdrop"])

    def forward(self, x):
        x = x + self.drop(self.attn(self.ln_1(x)))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    def __init__(self, config):
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config["n_positions"], config["n_embd"])
        self.drop = nn.Dropout(config["embd_pdrop"])
        self.h = nn.Sequential(*(Block(config) for _ in range(config["n_layer"])))
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def features(self, tokens):
        return self.ln_f(self.h(self.drop(self.wte(tokens) + self.wpe(pb.arange(tokens.shape[-1])))))

    def forward(self, tokens):
        """The logits of the token after each. The embedding doubles as the output layer."""
        return nn.linear(self.features(tokens), self.wte.weight)

    def loss(self, tokens):
        """How badly each row's tokens predict the next."""
        logits = self(tokens[:, :-1])
        return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), tokens[:, 1:].ravel())


def load_model(folder):
    model = GPT2(json.loads((folder / "config.json").read_text()))
    weights = {name.removeprefix("transformer."): x for name, x in pb.load(folder / "model.safetensors").items()}
    # Some files also hold each layer's causal mask.
    model.load_state_dict({name: x for name, x in weights.items() if not name.endswith(".attn.bias")})
    return model


def training_step(model, rate):
    optimizer = pb.optim.AdamW(model.parameters(), lr=rate)

    @pb.jit
    def step(tokens):
        with pb.autograd.train_mode():
            loss, gradients = pb.value_and_grad(GPT2.loss)(model, tokens)
        optimizer.step(gradients)  # unlike `.grad`, these take no memory between steps
        return loss

    return step


@pb.jit
def sample(model, tokens, known):
    """Keeps the first `known` tokens and draws the rest in turn. What follows a position cannot affect it."""

    def draw(position, tokens):
        logits = model.wte.weight @ model.features(tokens)[position - 1]
        tokens[position] = pb.random.categorical(logits / 0.8)
        return tokens

    return pb.fori_loop(known, len(tokens), draw, tokens)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=100, help="training steps")
    parser.add_argument("--batch", type=int, default=4, help="excerpts in a step")
    parser.add_argument("--length", type=int, default=128, help="tokens in an excerpt, and in the sample")
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--save", type=Path, help="a file for the tuned weights")
    options = parser.parse_args(arguments)
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        parser.error("--save must name a file in a folder that exists")  # now, and not after the training
    try:
        text, folder = options.text.read_text(encoding="utf-8"), Path(options.model)
        folder = folder if folder.is_dir() else Path(snapshot_download(options.model, allow_patterns=FILES))
        model, tokenizer = load_model(folder), Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    except (OSError, ValueError) as problem:
        sys.exit(f"cannot read the text or the model: {problem}")
    tokens = np.array(tokenizer.encode(text).ids)
    longest = min(max(len(tokens) - 1, 0), model.wpe.num_embeddings)
    if options.batch < 1 or not 1 < options.length <= longest:
        sys.exit(f"--batch must be positive, and --length from 2 to what the text and the model allow ({longest}).")

    pb.random.seed(0)
    excerpts = np.lib.stride_tricks.sliding_window_view(tokens, options.length + 1)
    step, losses = training_step(model, options.rate), []
    for _ in (progress := trange(options.steps)):
        losses.append(float(step(excerpts[np.asarray(pb.random.randint(len(excerpts), size=options.batch))])))
        progress.set_postfix(loss=f"{np.mean(losses[-10:]):.3f}")
    if losses:
        print(f"loss: {losses[0]:.3f} at first, {np.mean(losses[-10:]):.3f} over the last steps\n")
    if options.save:
        pb.save(options.save, model.state_dict())
    print(tokenizer.decode(sample(model, tokens[: options.length], min(4, options.length - 1)).tolist()))


if __name__ == "__main__":
    main()
