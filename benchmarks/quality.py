"""How good the models are, on data in the folder DENSEKIT_DATA."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

import densekit as dk
from densekit import nn
from densekit._io.fasta import read_alignment
from densekit._typing import Array

LIKELIHOOD = {
    "n_components": 500,
    "k": 10,
    "n_iter": 200,
    "learning_rate": 0.05,
    "schedule": "linear",
    "scaling": "max",
    "binarize": True,
}
DBN = {
    "hidden_layer_sizes": (500, 500, 2000),
    "scaling": "max",
    "pretrain_iter": 30,
    "max_iter": 300,
    "batch_size": 256,
    "learning_rate": "cosine",
    "alpha": 0,
    "weight_decay": 0.01,
    "input_dropout": 0.2,
    "dropout": 0.3,
    "label_smoothing": 0.1,
}
PROTEIN = {
    "n_components": 200,
    "visible": "softmax",
    "k": 20,
    "n_iter": 1500,
    "batch_size": 500,
    "learning_rate": 0.05,
    "schedule": "linear",
}


def _timed(model: Any, *data: Any) -> str:
    start = time.perf_counter()
    model.fit(*data)
    return f"fit in {time.perf_counter() - start:.1f} s on {model.engine_}"


def likelihood(device: str, temperatures: int = 100_000, **changes: Any) -> str:
    """MNIST's test images, with each pixel drawn as 0 or 1."""
    mnist = dk.load_dataset("mnist")
    test = 255 * (np.random.default_rng(0).random(mnist.X_test.shape) < mnist.X_test / 255)
    rbm = dk.RBM(**{"random_state": 0} | LIKELIHOOD | changes, device=device)
    parts = [_timed(rbm, mnist.X_train)]
    for method in ("ais", "reverse-ais"):
        log_z = rbm.log_partition(method, X=test, n_chains=512, n_temperatures=temperatures)
        parts.append(f"{method} {rbm.log_likelihood(test, log_z).mean():.2f} ± {log_z.stderr:.2f}")
    return "; ".join(parts)


def options(device: str) -> str:
    """The same, in a quarter of the epochs, with each option of the sampler."""
    chosen = [{}, {"rng": "taus-clcg4"}, {"sigmoid": "texture"}, {"precision": "float64"}]
    return "".join(
        f"\n  {c or 'default'}: {likelihood(device, 20_000, n_iter=50, **c)}" for c in chosen
    )


def dbn(device: str) -> str:
    mnist, errors = dk.load_dataset("mnist"), []
    for seed in range(3):
        model = dk.DBNClassifier(**DBN, random_state=seed, device=device)
        timing = _timed(model, mnist.X_train, mnist.y_train)
        errors.append(100 * (1 - model.score(mnist.X_test, mnist.y_test)))
    return f"test error {np.mean(errors):.3f}%, from {np.round(errors, 2)}; the last {timing}"


def bias_baseline(pairs: Array, ratings: Array, asked: Array) -> Array:
    """The mean plus a user's and an item's bias, with Koren's (2010) penalties of 15 and 10."""
    biases = [np.zeros(size) for size in np.vstack([pairs, asked]).max(axis=0) + 1]
    for _ in range(20):
        for side, penalty in ((1, 10), (0, 15)):
            rest = ratings - ratings.mean() - biases[1 - side][pairs[:, 1 - side]]
            sums, counts = (np.bincount(pairs[:, side], w, len(biases[side])) for w in (rest, None))
            biases[side] = sums / (counts + penalty)
    predicted = ratings.mean() + biases[0][asked[:, 0]] + biases[1][asked[:, 1]]
    return predicted.clip(ratings.min(), ratings.max())


def movielens(device: str, **changes: Any) -> str:
    path = Path(os.environ["DENSEKIT_DATA"], "movielens/ratings.csv")
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    pairs, ratings = table[:, :2].astype(np.int64), table[:, 2]
    held = np.random.default_rng(0).permutation(len(table)) < len(table) // 10
    model = dk.RBMRecommender(random_state=0, device=device, **changes)
    timing = _timed(model, pairs[~held], ratings[~held])
    guesses = model.predict(pairs[held]), bias_baseline(pairs[~held], ratings[~held], pairs[held])
    ours, theirs = (np.sqrt(np.mean((guess - ratings[held]) ** 2)) for guess in guesses)
    return f"RMSE {ours:.4f}, and the biases' {theirs:.4f}; {timing}"


def protein(device: str, **changes: Any) -> str:
    """Connected correlations of the letters at two sites, in the data and in fresh chains."""
    alignment = read_alignment(Path(os.environ["DENSEKIT_DATA"], "protein/PF00014.fasta"))
    states, count = alignment.states, len(alignment.alphabet)
    rbm = dk.RBM(**PROTEIN | changes, n_states=count, random_state=0, device=device)
    timing = _timed(rbm, states)
    sites = np.arange(states.shape[1]).repeat(count)
    correlations = [
        np.cov(np.eye(count)[rows].reshape(len(rows), -1).T)[sites[:, None] < sites]
        for rows in (states, rbm.sample(10_000, 5000))
    ]
    return f"Pearson {np.corrcoef(correlations)[0, 1]:.4f}; {timing}"


def vowels(device: str) -> str:
    """Japanese Vowels: which of nine speakers said a sequence."""
    data, scores = np.load(Path(os.environ["DENSEKIT_DATA"], "sequences/japanese-vowels.npz")), []
    for seed in range(3):
        steps = [nn.TimeDistributed(nn.Dense(64, "relu")) for _ in range(2)]
        layers = [*steps, nn.GlobalAveragePooling1D(), nn.Dense(9, "softmax")]
        model = nn.Sequential(layers, device=device, random_state=seed)
        model.compile(nn.Adam(3e-3), "sparse_categorical_crossentropy", ["accuracy"])
        model.fit(data["x_train"], data["y_train"], epochs=100, verbose=0, mask=data["mask_train"])
        scores.append(
            100 * model.evaluate(data["x_test"], data["y_test"], mask=data["mask_test"])[1]
        )
    return f"test accuracy {np.mean(scores):.1f}%, from {np.round(scores, 1)}, on {model.engine_}"


def main() -> None:
    tasks = {task.__name__: task for task in (likelihood, options, dbn, movielens, protein, vowels)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    for name in given.tasks:
        print(f"{name}: {tasks[name](given.device)}", flush=True)


if __name__ == "__main__":
    main()
