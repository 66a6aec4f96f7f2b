"""Small models that between them have every layer, loss and optimizer."""

from dataclasses import dataclass, field

import numpy as np

from densekit import nn

MISH = "x * tanh(softplus(x))"


@dataclass
class Case:
    shape: tuple
    layers: object  # a function, so that each model has its own
    loss: object
    optimizer: object
    masked: bool = False
    weighted: bool = False
    count: int = 11
    arrays: dict = field(init=False)

    def __post_init__(self):
        rng, model = np.random.default_rng(0), self.model()
        first, (*rows, width) = model.layers[0], model.output_shape[1:]
        size, rows = (self.count, *self.shape), (self.count, *rows)
        looks_up = isinstance(first, nn.Embedding)
        x = rng.integers(first.input_dim, size=size) if looks_up else rng.normal(size=size)
        y = {
            nn.SparseCategoricalCrossentropy: rng.integers(width, size=rows),
            nn.CategoricalCrossentropy: rng.dirichlet(np.ones(width), rows),
        }.get(type(model.loss), rng.random((*rows, width)))
        self.arrays = {"x": x, "y": y, "mask": None, "sample_weight": None}
        if self.masked:
            self.arrays["mask"] = rng.random(size[:2]) < 0.7
            self.arrays["mask"][1] = False
        if self.weighted:
            self.arrays["sample_weight"] = rng.random(rows) * (rng.random(rows) < 0.8)

    def model(self, **choice):
        """Its weights are all different, and the same on every call."""
        model = nn.Sequential([nn.Input(self.shape), *self.layers()], random_state=0, **choice)
        rng = np.random.default_rng(1)
        model.set_weights(
            [(w + 0.3 * rng.random(w.shape) - 0.1).astype(np.float32) for w in model.get_weights()]
        )
        model.compile(type(self.optimizer)(**self.optimizer.get_config()), self.loss)
        return model


CASES = {
    "plain": Case(
        (19,),
        lambda: [nn.Dense(21, "tanh"), nn.Dense(5, "softmax")],
        "sparse_categorical_crossentropy",
        nn.Adam(0.01, epsilon=0.1),
        weighted=True,
    ),
    "norms": Case(
        (7,),
        lambda: [
            nn.BatchNormalization(scale=False),
            nn.Dense(18, use_bias=False, kernel_regularizer=nn.L1L2(0.01, 0.1)),
            nn.BatchNormalization(momentum=0.8, gamma_regularizer="l2"),
            nn.Activation("gelu"),
            nn.Dense(9, "sigmoid", bias_regularizer=nn.L1(0.1)),
            nn.LayerNormalization(beta_regularizer="l2"),
            nn.Dense(3, "softmax"),
        ],
        nn.CategoricalCrossentropy(label_smoothing=0.1),
        nn.SGD(0.05, 0.5, nesterov=True),
    ),
    "pooled": Case(
        (5, 3),
        lambda: [
            nn.TimeDistributed(nn.Dense(17, MISH)),
            nn.BatchNormalization(),
            nn.GlobalAveragePooling1D(),
            nn.Activation("silu"),
            nn.Dense(2, "sigmoid"),
        ],
        nn.BinaryCrossentropy(label_smoothing=0.2),
        nn.AdamW(0.01, epsilon=0.1, weight_decay=0.5),
        masked=True,
        weighted=True,
    ),
    "tagged": Case(
        (4,),
        lambda: [
            nn.Embedding(19, 6, embeddings_regularizer="l2"),
            nn.LayerNormalization(center=False),
            nn.Dense(5, "softmax"),
            nn.Dense(4),
        ],
        nn.SparseCategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        nn.RMSprop(0.01, epsilon=0.1),
        masked=True,
        weighted=True,
    ),
    "flattened": Case(
        (3, 2, 2),
        lambda: [
            nn.Dense(5, "tanh", trainable=False),
            nn.Dense(3, "elu"),
            nn.Flatten(),
            nn.BatchNormalization(trainable=False),
            nn.Dense(6, "tanh", trainable=False),
            nn.Dense(3, "softmax"),
        ],
        "mse",
        nn.SGD(0.3, 0.9),
        masked=True,
    ),
    "formula": Case(
        (3, 4),
        lambda: [nn.Dense(70, "sin(x) + erf(x) / (2 + cos(x))"), nn.Dense(2, "softplus")],
        "y_pred ** 1.5 - y_true * log(y_pred) + sqrt(1 + square(y_true - y_pred))",
        nn.SGD(0.05),
        masked=True,
    ),
}
