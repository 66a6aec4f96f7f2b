"""Outputs, gradients and ten steps in float64, beside the same model written in PyTorch."""

from dataclasses import replace

import numpy as np
import pytest

from densekit import nn
from tests.models.sequential.cases import CASES, MISH

torch = pytest.importorskip("torch")
F = torch.nn.functional
ACTIVATIONS = {
    "linear": lambda x: x,
    "softmax": lambda x: x.softmax(-1),
    MISH: F.mish,
    "sin(x) + erf(x) / (2 + cos(x))": lambda x: x.sin() + x.erf() / (2 + x.cos()),
    "hard_sigmoid": F.hardsigmoid,
    "exponential": torch.exp,
}


def through(layer, weights, x, mask, training):
    """The layer's output, and the mask that still applies."""
    layer = getattr(layer, "layer", layer)
    w = dict(zip(layer._arrays, weights, strict=True))
    keep = 1 if mask is None else mask.reshape(*mask.shape, *[1] * (x.ndim - 2))
    match layer:
        case nn.Dense():
            x = x @ w["kernel"] + w.get("bias", 0)
        case nn.Embedding():
            x = F.embedding(x, w["embeddings"])
        case nn.LayerNormalization():
            x = F.layer_norm(x, x.shape[-1:], w.get("gamma"), w.get("beta"), layer.epsilon)
        case nn.BatchNormalization():
            rows = slice(None) if mask is None else mask
            statistics = w["moving_mean"], w["moving_variance"], w.get("gamma"), w.get("beta")
            live, out = training and layer.trainable, torch.zeros_like(x)
            flat = x[rows].reshape(-1, x.shape[-1])
            flat = F.batch_norm(flat, *statistics, live, 1 - layer.momentum, layer.epsilon)
            out[rows] = flat.reshape(x[rows].shape)
            x = out
        case nn.GlobalAveragePooling1D():
            return (x * keep).sum(1) / (
                x.shape[1] if mask is None else keep.sum(1).clamp(min=1)
            ), None
        case nn.Flatten():
            return (x * keep).flatten(1), None
    name = getattr(layer, "activation", "linear")
    return (ACTIVATIONS.get(name) or getattr(F, name))(x), mask


def row_losses(loss, p, y):
    match loss:
        case nn.MeanSquaredError():
            return F.mse_loss(p, y, reduction="none").mean(-1)
        case nn.MeanAbsoluteError():
            return F.l1_loss(p, y, reduction="none").mean(-1)
        case nn.Huber():
            return F.huber_loss(p, y, reduction="none", delta=loss.delta).mean(-1)
        case nn.BinaryCrossentropy():
            y = y * (1 - loss.label_smoothing) + loss.label_smoothing / 2
            return F.binary_cross_entropy(
                p.sigmoid() if loss.from_logits else p, y, reduction="none"
            ).mean(-1)
        case str():
            return (p**1.5 - y * p.log() + (1 + (y - p) ** 2).sqrt()).mean(-1)
    logits, options = p if loss.from_logits else p.log(), {"label_smoothing": loss.label_smoothing}
    y = y.movedim(-1, 1) if y.ndim == p.ndim else y
    return F.cross_entropy(logits.movedim(-1, 1), y, reduction="none", **options)


class Twin:
    def __init__(self, model):
        self.model = model
        self.weights = [[torch.tensor(w) for w in layer.weights] for layer in model.layers]
        self.trained = [
            w.requires_grad_()
            for layer, own in zip(model.layers, self.weights, strict=True)
            for w in own[: len(layer.trainable_weights)]
        ]

    def output(self, x, mask, training=False):
        x, mask = torch.tensor(x), None if mask is None else torch.tensor(mask)
        for layer, weights in zip(self.model.layers, self.weights, strict=True):
            x, mask = through(layer, weights, x, mask, training)
        return x, mask

    def loss(self, x, y, mask, sample_weight, training):
        p, mask = self.output(x, mask, training)
        losses = row_losses(self.model.loss, p, torch.tensor(y))
        losses = losses if sample_weight is None else losses * torch.tensor(sample_weight)
        total = (losses if mask is None else losses[mask]).mean()
        for layer, weights in zip(self.model.layers, self.weights, strict=True):
            for name, w in zip(layer._core._arrays, weights, strict=True):
                if found := getattr(layer._core, f"{name}_regularizer", None):
                    total += (
                        getattr(found, "l1", 0) * w.abs().sum()
                        + getattr(found, "l2", 0) * (w**2).sum()
                    )
        return total

    def steps(self, arrays, count):
        o = self.model.optimizer
        if isinstance(o, nn.Adam):
            optimizer = torch.optim.AdamW(
                self.trained, o.learning_rate, weight_decay=o.weight_decay
            )
        elif isinstance(o, nn.RMSprop):
            optimizer = torch.optim.RMSprop(self.trained, o.learning_rate, o.rho, o.epsilon)
        else:
            optimizer = torch.optim.SGD(
                self.trained, o.learning_rate, o.momentum, nesterov=o.nesterov
            )
        for step in range(1, count + 1):
            if isinstance(o, nn.Adam):  # PyTorch adds it after the bias correction
                optimizer.param_groups[0]["eps"] = o.epsilon / (1 - o.beta_2**step) ** 0.5
            optimizer.zero_grad()
            (loss := self.loss(**arrays, training=True)).backward()
            optimizer.step()
            yield loss.item()


def ending_in(activation, loss, optimizer=None):
    return replace(
        CASES["plain"],
        layers=lambda: [nn.Dense(6, "relu"), nn.Dense(3, activation)],
        loss=loss,
        optimizer=optimizer or nn.SGD(0.1),
    )


ALL = {
    **CASES,
    **{f"mse-{name}": ending_in(name, "mse") for name in ("linear", "sigmoid", "leaky_relu")},
    **{f"mae-{name}": ending_in(name, "mae", nn.RMSprop()) for name in ("selu", "softsign")},
    **{
        f"huber-{name}": ending_in(name, nn.Huber(0.3), nn.Adam())
        for name in ("relu6", "exponential")
    },
    "bce-softmax": ending_in("softmax", "binary_crossentropy", nn.AdamW()),
    "bce-logits": ending_in("linear", nn.BinaryCrossentropy(from_logits=True)),
    "cce-logits": ending_in("linear", nn.CategoricalCrossentropy(from_logits=True)),
}


def assert_close(got, want):
    np.testing.assert_allclose(got, want.detach() if torch.is_tensor(want) else want, 1e-8, 1e-10)


@pytest.mark.parametrize("name", ALL)
def test_outputs_losses_and_ten_steps(name, device):
    arrays, model = ALL[name].arrays, ALL[name].model(device=device, precision="float64")
    twin = Twin(model)
    want, mask = twin.output(arrays["x"], arrays["mask"])
    rows = slice(None) if mask is None else mask.numpy()
    assert_close(model.predict(arrays["x"], mask=arrays["mask"])[rows], want[rows])
    assert_close(model.evaluate(**arrays), twin.loss(**arrays, training=False))
    losses = model.fit(**arrays, batch_size=99, epochs=10, verbose=0).history["loss"]
    assert_close(losses, list(twin.steps(arrays, 10)))
    for got, wanted in zip(model.weights, sum(twin.weights, []), strict=True):  # noqa: RUF017
        assert_close(got, wanted)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Dense(4, "gelu"),
        lambda: nn.TimeDistributed(nn.Dense(18, "softmax", use_bias=False)),
        lambda: nn.Activation(MISH),
        lambda: nn.Embedding(9, 3),
        *(nn.BatchNormalization, nn.LayerNormalization, nn.Flatten, nn.GlobalAveragePooling1D),
    ],
    ids=range(8),
)
def test_a_layer_s_own_passes(make, training, where):
    rng, layer = np.random.default_rng(0), make()
    looks_up = isinstance(layer, nn.Embedding)
    x = torch.tensor(rng.integers(9, size=(5, 3)) if looks_up else rng.normal(size=(5, 3, 7)))
    layer.build(x.shape)
    layer.set_weights([w + rng.random(w.shape) for w in layer.weights])
    weights = [torch.tensor(w) for w in layer.weights]
    wanted = [w.requires_grad_() for w in weights[: len(layer.trainable_weights)]]
    placed = (lambda a: a.detach().cuda()) if where == "cuda" else (lambda a: a.detach().numpy())
    got = layer.forward(placed(x), training=training, precision="float64")
    want, _ = through(layer, weights, x if looks_up else x.requires_grad_(), None, training)
    dy = torch.tensor(rng.normal(size=want.shape))
    want.backward(dy)
    dx = layer.backward(placed(dy))
    assert type(got) is type(placed(x))
    assert_close(torch.as_tensor(got).cpu(), want)
    assert (
        dx is None if looks_up else torch.allclose(torch.as_tensor(dx).cpu(), x.grad, 1e-8, 1e-10)
    )
    for ours, theirs in zip(
        [*layer.gradients, *layer.weights], [w.grad for w in wanted] + weights, strict=True
    ):
        assert_close(ours, theirs)
