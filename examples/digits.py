"""Trains a convolutional network on scikit-learn's handwritten digits, and tests it on a held-out quarter.

Under `mpiexec -n 2`, each process takes half of every batch.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import pullback as pb
from pullback import distributed, nn

BATCH = 64


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def train(model, images, labels, epochs):
    """Returns each epoch's mean loss."""
    rank, size, steps = distributed.rank(), distributed.size(), len(images) // BATCH
    optimizer = pb.optim.AdamW(model.parameters(), lr=0.005)
    schedule = pb.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)

    @pb.jit
    def step(images, labels):
        with pb.autograd.record():
            # Over the ranks this averages to the batch's mean, even if their parts differ in size.
            loss = nn.cross_entropy(model(images), labels, reduction="sum", label_smoothing=0.1) * size / BATCH
        loss.backward()
        distributed.average_gradients(model)
        optimizer.step()
        schedule.step()
        return distributed.all_reduce(loss, "mean")

    losses = []
    for _ in (progress := trange(epochs, unit="epoch", disable=rank > 0)):
        batches = pb.random.permutation(len(images)).numpy()[: steps * BATCH].reshape(steps, BATCH)
        losses.append(np.mean([float(step(images[own], labels[own])) for own in batches[:, rank::size]]))
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return losses


def plot(losses, images, labels, guesses, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subfigures(1, 2)
    left.subplots().plot(range(1, len(losses) + 1), losses)
    left.axes[0].set(xlabel="epoch", ylabel="training loss")
    right.suptitle("guesses on held-out digits, mistakes first")
    for axes, n in zip(right.subplots(3, 6).flat, np.argsort(guesses == labels, stable=True), strict=False):
        axes.imshow(images[n, 0], cmap="gray_r")
        axes.set_title(guesses[n], color="black" if guesses[n] == labels[n] else "red")
        axes.set_axis_off()
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--epochs", type=int, default=15, help="passes over the training digits")
    parser.add_argument("--plot", type=Path, default="digits.png", help="where to save the plot")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error("--epochs must be positive")
    if not options.plot.parent.is_dir():
        parser.error("--plot must be in a folder that exists")
    digits = load_digits()
    pixels = (digits.images[:, None] / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(pixels, digits.target, random_state=0)

    pb.random.seed(0)  # so every rank starts from the same weights, and shuffles alike
    model = network()
    losses = train(model, images, labels, options.epochs)
    if distributed.rank() == 0:
        guesses = model(test_images).argmax(axis=1).numpy()
        print(f"last loss {losses[-1]:.4f}, held-out accuracy {np.mean(guesses == test_labels):.2%}")
        plot(losses, test_images, test_labels, guesses, options.plot)
        print(f"plot saved to {options.plot}")


if __name__ == "__main__":
    main()
