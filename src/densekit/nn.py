"""Networks composed from layers, in the style of Keras. docs/sequential.md is the guide."""

from densekit._models.sequential.callbacks import (
    Callback,
    EarlyStopping,
    History,
    LearningRateScheduler,
    ModelCheckpoint,
)
from densekit._models.sequential.layer import Layer
from densekit._models.sequential.layers import (
    Activation,
    BatchNormalization,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalAveragePooling1D,
    Input,
    LayerNormalization,
    TimeDistributed,
)
from densekit._models.sequential.model import Sequential
from densekit._models.sequential.parts import (
    L1,
    L1L2,
    L2,
    SGD,
    Adam,
    AdamW,
    BinaryCrossentropy,
    CategoricalCrossentropy,
    Huber,
    MeanAbsoluteError,
    MeanSquaredError,
    RMSprop,
    SparseCategoricalCrossentropy,
)

__all__ = [
    "L1",
    "L1L2",
    "L2",
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "BatchNormalization",
    "BinaryCrossentropy",
    "Callback",
    "CategoricalCrossentropy",
    "Dense",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Flatten",
    "GlobalAveragePooling1D",
    "History",
    "Huber",
    "Input",
    "Layer",
    "LayerNormalization",
    "LearningRateScheduler",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "ModelCheckpoint",
    "RMSprop",
    "Sequential",
    "SparseCategoricalCrossentropy",
    "TimeDistributed",
]

for _name in __all__:  # pickles name these, and must outlive the paths of their files
    globals()[_name].__module__ = __name__
