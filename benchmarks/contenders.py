"""densekit and its peers. Each takes a workload and a device, and returns a `Fit`."""

import warnings
from collections.abc import Callable
from itertools import chain, pairwise
from typing import Any

import numpy as np

from benchmarks.workloads import LEARNING_RATE, Workload

#: Trains from the initial weights for some epochs, waits for the end, and returns the last epoch's
#: mean loss.
Fit = Callable[[int], float]


def _estimator(module: Any, w: Workload, **extra: Any) -> Fit:
    X, y = w.data()
    y = y.ravel() if y.shape[1:] == (1,) else y
    kind = module.MLPRegressor if w.regression else module.MLPClassifier
    model = kind(
        hidden_layer_sizes=w.widths[1:-1],
        activation=w.activation,
        batch_size=w.batch,
        learning_rate_init=LEARNING_RATE,
        alpha=0,
        n_iter_no_change=np.inf,
        random_state=0,
        **extra,
    )

    def fit(epochs: int) -> float:
        with warnings.catch_warnings(action="ignore"):
            return float(model.set_params(max_iter=epochs).fit(X, y).loss_)

    return fit


def sequential_fit(w: Workload, device: str) -> Fit:
    from densekit import nn

    X, y = w.data()
    hidden = [(nn.Dense(width, w.activation), nn.Dropout(w.dropout)) for width in w.widths[1:-1]]
    last = nn.Dense(w.widths[-1], None if w.regression else "softmax")
    precision = w.precision if device == "cuda" else "float32"
    model = nn.Sequential(
        [nn.Input(X.shape[1:]), *chain(*hidden), last], device=device, precision=precision
    )
    initial = list(chain(*w.initial_weights()))

    def fit(epochs: int) -> float:
        model.set_weights(initial)
        loss = "mse" if w.regression else "sparse_categorical_crossentropy"
        model.compile(nn.Adam(LEARNING_RATE, epsilon=1e-8), loss)
        last_loss = model.fit(X, y, w.batch, epochs, verbose=0).history["loss"][-1]
        return last_loss / 2 if w.regression else last_loss

    return fit


def densekit_fit(w: Workload, device: str) -> Fit:
    import densekit

    if w.length:
        return sequential_fit(w, device)
    precision = w.precision if device == "cuda" else "float32"
    extra = {"dropout": w.dropout, "n_models": w.models}
    return _estimator(densekit, w, **extra, device=device, precision=precision)


def sklearn_fit(w: Workload, device: str) -> Fit:
    from sklearn import neural_network

    return _estimator(neural_network, w)


def products_alone(w: Workload, device: str) -> Fit:
    """Only a step's matrix products, by NumPy's BLAS, on one batch that stays in the cache."""
    rng, products = np.random.default_rng(0), []
    for i, (k, n) in enumerate(pairwise(w.widths)):
        x, weights, delta = (
            rng.standard_normal(shape, np.float32) for shape in ((w.batch, k), (k, n), (w.batch, n))
        )
        pairs = [(x, weights), (x.T, delta)] + [(delta, weights.T)] * bool(i)
        products += [(a, b, a @ b) for a, b in pairs]

    def fit(epochs: int) -> float:
        for _ in range(epochs * w.steps):
            for a, b, out in products:
                np.matmul(a, b, out)
        return np.nan

    return fit


def jax_fit(w: Workload, device: str) -> Fit:
    """An epoch is one jitted `scan`, unrolled on the GPU. Several models are a `vmap` of it."""
    import jax
    import jax.numpy as jnp
    import optax

    if (jax.default_backend() == "gpu") != (device == "cuda"):
        raise RuntimeError(f"JAX runs on {jax.default_backend()} here")
    dtype = jnp.bfloat16 if w.precision == "bf16" else jnp.float32
    activation, adam = getattr(jax.nn, w.activation), optax.adam(LEARNING_RATE)

    def loss(layers: Any, x: Any, y: Any, key: Any) -> Any:
        for i, (weights, biases) in enumerate(layers):
            x = x.astype(dtype) @ weights.astype(dtype) + biases.astype(dtype)
            if i < len(layers) - 1:
                x = activation(x)
                if w.dropout:
                    kept = jax.random.bernoulli(jax.random.fold_in(key, i), 1 - w.dropout, x.shape)
                    x = x * kept / (1 - w.dropout)
        x = x.astype(jnp.float32)
        if w.regression:
            return 0.5 * jnp.square(x - y).mean()
        return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()

    def epoch(state: Any, order: Any, key: Any, X: Any, y: Any) -> Any:
        def step(state: Any, batch: Any) -> Any:
            (layers, moments), (rows, key) = state, batch
            value, gradient = jax.value_and_grad(loss)(layers, X[rows], y[rows], key)
            change, moments = adam.update(gradient, moments)
            return (optax.apply_updates(layers, change), moments), value

        unroll = 8 if device == "cuda" and max(w.widths) < 2048 else 1
        return jax.lax.scan(step, state, (order, jax.random.split(key, w.steps)), unroll=unroll)

    X, y = map(jnp.asarray, w.data())
    orders, start, initial = jnp.asarray(w.orders()), adam.init, w.initial_weights()
    if w.models > 1:
        epoch, start = jax.vmap(epoch, (0, 0, None, None, None)), jax.vmap(adam.init)
        turns = np.arange(len(orders))[:, None] + np.arange(w.models)
        orders, initial = orders[turns % len(orders)], w.stacked_weights()
    epoch, initial = jax.jit(epoch, donate_argnums=0), jax.tree.map(jnp.asarray, initial)
    epochs_in = [(order, jax.random.key(i)) for i, order in enumerate(orders)]

    def fit(epochs: int) -> float:
        state = jax.tree.map(jnp.copy, (initial, start(initial)))
        for order, key in epochs_in[:epochs]:
            state, losses = epoch(state, order, key, X, y)
        return float(losses.mean())

    return fit


def torch_fit(w: Workload, device: str, *, tuned: bool = False) -> Fit:
    """Fused Adam. `tuned` compiles the model, and replays many steps as one CUDA graph."""
    import torch
    from torch.nn import functional

    torch.backends.cuda.matmul.allow_tf32 = True
    X, y = (torch.as_tensor(array, device=device) for array in w.data())
    orders = torch.as_tensor(w.orders(), device=device).long()
    arrays = [a.T for layer in w.initial_weights() for a in layer]
    if w.models > 1:  # rows are then (models, batch), and a layer is one batched product
        turns = (torch.arange(len(orders))[:, None] + torch.arange(w.models)) % len(orders)
        orders = orders[turns].transpose(1, 2).contiguous()
        arrays = [a for weights, biases in w.stacked_weights() for a in (weights, biases[:, None])]
    linear = functional.linear if w.models == 1 else lambda x, a, b: torch.baddbmm(b, x, a)
    initial = [torch.as_tensor(a.copy(), device=device) for a in arrays]
    parameters = [tensor.clone().requires_grad_() for tensor in initial]
    adam = torch.optim.Adam(parameters, LEARNING_RATE, fused=True, capturable=tuned)
    activation = getattr(torch, w.activation)

    def loss(rows: Any) -> Any:
        x = X[rows]
        with torch.autocast(device, torch.bfloat16, w.precision == "bf16", cache_enabled=False):
            for i in range(0, len(parameters), 2):
                x = linear(x, parameters[i], parameters[i + 1])
                if i < len(parameters) - 2:
                    x = functional.dropout(activation(x), w.dropout) if w.dropout else activation(x)
            if w.regression:
                return 0.5 * functional.mse_loss(x, y[rows])
            return functional.cross_entropy(x.flatten(0, -2), y[rows].flatten())

    torch._dynamo.config.recompile_limit = 64  # one process compiles `loss` for every workload
    objective = torch.compile(loss, dynamic=False) if tuned else loss
    span = max(n for n in range(1, 61) if w.steps % n == 0)
    batches = orders[0, :span].clone()

    def steps() -> Any:
        losses = []
        for rows in batches:
            adam.zero_grad()
            value = objective(rows)
            value.backward()
            adam.step()
            losses.append(value.detach())
        return torch.stack(losses).mean()

    run = graphed(torch, steps) if tuned else steps

    def fit(epochs: int) -> float:
        with torch.no_grad():
            for parameter, start in zip(parameters, initial, strict=True):
                parameter.copy_(start)
                for slot in adam.state[parameter].values():
                    slot.zero_()
        for order in orders[:epochs]:
            losses = []
            for some in order.split(span):
                batches.copy_(some)
                losses.append(run().clone())
        return float(torch.stack(losses).mean())

    return fit


def graphed(torch: Any, work: Callable[[], Any]) -> Callable[[], Any]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = work()

    def replay(
        _owner: object = work,
    ) -> Any:  # the graph reads tensors that only `work` keeps alive
        graph.replay()
        return result

    return replay
