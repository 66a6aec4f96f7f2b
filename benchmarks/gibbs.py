"""densekit and its peers on an RBM. A fit returns the reconstruction error of some rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from benchmarks.contenders import Fit, graphed
from benchmarks.workloads import GibbsWorkload
from densekit._typing import Array

RATE = 0.05


def _error(X: Array, weights: Any, visible: Any, hidden: Any) -> float:
    # With no BLAS, whose threads would go on spinning beside the next fit.
    rows, weights = X[:32], np.asarray(weights)
    features = expit(np.einsum("rv,vh->rh", rows, weights) + np.asarray(hidden))
    back = expit(np.einsum("rh,vh->rv", features, weights) + np.asarray(visible))
    return float(np.square(back - rows).sum(axis=1).mean())


def _start(w: GibbsWorkload, X: Array) -> list[Array]:
    weights = np.random.RandomState(0).normal(0, 0.01, w.widths)
    parts = weights, logit(X.mean(axis=0).clip(1e-3, 1 - 1e-3)), np.zeros(w.widths[1])
    return [part.astype(np.float32) for part in parts]


def _estimator(w: GibbsWorkload, make: Callable[..., Any]) -> Fit:
    X, _ = w.data()
    model = make(w.widths[1], batch_size=w.batch, learning_rate=RATE, random_state=0)

    def fit(epochs: int) -> float:
        model.set_params(n_iter=epochs).fit(X)
        return _error(X, model.components_.T, model.intercept_visible_, model.intercept_hidden_)

    return fit


def densekit_fit(w: GibbsWorkload, device: str) -> Fit:
    import densekit

    arguments = {"method": "cd", "k": w.k, "centered": False, "device": device} | dict(w.options)
    return _estimator(w, partial(densekit.RBM, **arguments))


def sklearn_fit(w: GibbsWorkload, device: str) -> Fit:
    """Its chains persist, which is the same work."""
    from sklearn.neural_network import BernoulliRBM

    return _estimator(w, BernoulliRBM)


def jax_fit(w: GibbsWorkload, device: str) -> Fit:
    """An epoch is one jitted `scan`, with the sweeps of a step unrolled."""
    import jax
    import jax.numpy as jnp
    from jax.nn import sigmoid

    if (jax.default_backend() == "gpu") != (device == "cuda"):
        raise RuntimeError(f"JAX runs on {jax.default_backend()} here")

    @partial(jax.jit, donate_argnums=0)
    def epoch(state: Any, order: Any, key: Any, X: Any) -> Any:
        def step(state: Any, batch: Any) -> Any:
            (weights, a, c), (rows, key) = state, batch
            v = data = X[rows]
            p = data_means = sigmoid(data @ weights + c)
            for up, down in jax.random.split(key, (w.k, 2)):
                h = jax.random.bernoulli(up, p).astype(jnp.float32)
                v = jax.random.bernoulli(down, sigmoid(h @ weights.T + a)).astype(jnp.float32)
                p = sigmoid(v @ weights + c)
            weights += RATE / w.batch * (data.T @ data_means - v.T @ p)
            a, c = a + RATE * (data - v).mean(0), c + RATE * (data_means - p).mean(0)
            return [weights, a, c], None

        unroll = 4 if device == "cuda" and w.k == 1 else 1
        return jax.lax.scan(step, state, (order, jax.random.split(key, w.steps)), unroll=unroll)[0]

    host, _ = w.data()
    X, initial = jnp.asarray(host), [jnp.asarray(part) for part in _start(w, host)]
    epochs_in = [(jnp.asarray(order), jax.random.key(i)) for i, order in enumerate(w.orders())]

    def fit(epochs: int) -> float:
        state = jax.tree.map(jnp.copy, initial)
        for order, key in epochs_in[:epochs]:
            state = epoch(state, order, key, X)
        return _error(host, *state)

    return fit


def torch_fit(w: GibbsWorkload, device: str, *, tuned: bool = False) -> Fit:
    """`tuned` compiles the sweep and the means, and replays many steps as one CUDA graph."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    host, _ = w.data()
    X, orders = torch.as_tensor(host, device=device), torch.as_tensor(w.orders(), device=device)
    initial = [torch.as_tensor(part, device=device) for part in _start(w, host)]
    weights, a, c = state = [tensor.clone() for tensor in initial]

    def start(rows: Any) -> Any:
        data = X[rows]
        return data, torch.sigmoid(data @ weights + c)

    def sweep(p: Any) -> Any:
        q = torch.sigmoid((torch.rand_like(p) < p).float() @ weights.T + a)
        v = (torch.rand_like(q) < q).float()
        return v, torch.sigmoid(v @ weights + c)

    def move_biases(data: Any, data_means: Any, v: Any, p: Any) -> None:
        a.add_(RATE * (data - v).mean(0))
        c.add_(RATE * (data_means - p).mean(0))

    if tuned:
        torch._dynamo.config.recompile_limit = 64  # one process compiles these for every workload
        start, sweep, move_biases = (
            torch.compile(part, dynamic=False) for part in (start, sweep, move_biases)
        )
    span = max(n for n in range(1, 21) if w.steps % n == 0)
    batches = orders[0, :span].long()

    def steps() -> None:
        for rows in batches:
            _, p = data, data_means = start(rows)
            for _ in range(w.k):
                v, p = sweep(p)
            weights.addmm_(data.T, data_means, alpha=RATE / w.batch)
            weights.addmm_(v.T, p, alpha=-RATE / w.batch)
            move_biases(data, data_means, v, p)

    run = graphed(torch, steps) if tuned else steps

    def fit(epochs: int) -> float:
        for tensor, first in zip(state, initial, strict=True):
            tensor.copy_(first)
        for order in orders[:epochs]:
            for some in order.split(span):
                batches.copy_(some)
                run()
        return _error(host, *(tensor.cpu() for tensor in state))

    return fit
