"""Times `mnist`'s class probabilities for many rows that are already on the device."""

import argparse
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import roster
from benchmarks.workloads import WORKLOADS
from densekit._typing import Array

#: Predicts all the rows and waits for that. It returns the first few, on the host.
Predict = Callable[[], Array]

_WORKLOAD = WORKLOADS["mnist"].cut(32, (1, 1))
_CHECKED = 256


def _rows(count: int) -> Array:
    X, _ = _WORKLOAD.data()
    return X[np.arange(count) % len(X)]


def _estimator(model: Any, X: Any, first: Callable[[Any], Array]) -> Predict:
    with warnings.catch_warnings(action="ignore"):
        model.set_params(hidden_layer_sizes=_WORKLOAD.widths[1:-1], max_iter=1)
        model.fit(*_WORKLOAD.data())
    for i, (weights, biases) in enumerate(_WORKLOAD.initial_weights()):
        model.coefs_[i][:], model.intercepts_[i][:] = weights, biases
    return lambda: first(model.predict_proba(X)[:_CHECKED])


def _densekit(X: Array, device: str) -> Predict:
    from densekit import MLPClassifier

    if device == "cpu":
        return _estimator(MLPClassifier(device=device), X, np.asarray)
    import torch  # to hold the rows

    held = torch.as_tensor(X, device=device)
    return _estimator(MLPClassifier(device=device), held, lambda result: result.cpu().numpy())


def _sklearn(X: Array, device: str) -> Predict:
    from sklearn.neural_network import MLPClassifier

    return _estimator(MLPClassifier(), X, np.asarray)


def _jax(X: Array, device: str) -> Predict:
    import jax

    @jax.jit
    def predict(layers: Any, x: Any) -> Any:
        for weights, biases in layers[:-1]:
            x = jax.nn.relu(x @ weights + biases)
        return jax.nn.softmax(x @ layers[-1][0] + layers[-1][1])

    layers, held = jax.device_put((_WORKLOAD.initial_weights(), X))
    return lambda: np.asarray(predict(layers, held)[:_CHECKED])


def _torch(X: Array, device: str, *, tuned: bool = False) -> Predict:
    """Bias and ReLU are fused into the product, unless the compiler is left to do better."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    put = partial(torch.as_tensor, device=device)
    held, (*hidden, last) = put(X), [(put(b), put(w)) for w, b in _WORKLOAD.initial_weights()]

    def predict(x: Any) -> Any:
        for biases, weights in hidden:
            x = (
                (x @ weights + biases).relu()
                if tuned
                else torch._addmm_activation(biases, x, weights)
            )
        return torch.addmm(last[0], x, last[1]).softmax(1)

    run = torch.compile(predict, mode="max-autotune-no-cudagraphs") if tuned else predict
    return lambda: run(held)[:_CHECKED].cpu().numpy()


_MAKERS = {
    "densekit": _densekit,
    "jax": _jax,
    "torch-tuned": partial(_torch, tuned=True),
    "torch": _torch,
    "sklearn": _sklearn,
}


@cache
def _prepared(contender: str, rows: int, device: str) -> Predict:
    return _MAKERS[contender](_rows(rows), device)


def timed(contender: str, rows: int, device: str) -> tuple[float, Array]:
    """Seconds and the first results, after a call that wakes the device."""
    predict = _prepared(contender, rows, device)
    predict()
    start = time.perf_counter()
    result = predict()
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    roster.add_options(parser, roster.PEERS)
    options = parser.parse_args()
    device, contenders = roster.chosen(options)
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            c: stack.enter_context(ProcessPoolExecutor(1, context, roster.confine, (device, None)))
            for c in contenders
        }
        rounds = [
            {c: workers[c].submit(timed, c, options.rows, device).result() for c in contenders}
            for _ in range(options.repeats)
        ]
    print("| Contender | Milliseconds | Largest difference from densekit's |\n|---|--:|--:|")
    for contender in contenders:
        seconds = statistics.median(turn[contender][0] for turn in rounds)
        apart = np.abs(rounds[0][contender][1] - rounds[0]["densekit"][1]).max()
        print(f"| {contender} | {1e3 * seconds:.2f} | {apart:.0e} |")


if __name__ == "__main__":
    main()
