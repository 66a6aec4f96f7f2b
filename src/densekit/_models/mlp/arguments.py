"""The constructor arguments that both estimators share: their limits and their documentation."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils._param_validation import Interval, Options, StrOptions

from densekit._math.activations import ACTIVATIONS
from densekit._models.limits import COMMON, COUNT, FRACTION, NOT_NEGATIVE, POSITIVE
from densekit._training.schedules import SCHEDULES

CONSTRAINTS: dict[str, list[Any]] = {
    "hidden_layer_sizes": ["array-like", COUNT],
    "activation": [StrOptions(set(ACTIVATIONS))],
    "solver": [StrOptions({"lbfgs", "sgd", "adam"})],
    "alpha": [NOT_NEGATIVE],
    "batch_size": [StrOptions({"auto"}), COUNT],
    "learning_rate": [StrOptions(set(SCHEDULES))],
    "learning_rate_init": [POSITIVE],
    "power_t": [NOT_NEGATIVE],
    "max_iter": [COUNT],
    "shuffle": ["boolean"],
    "tol": [NOT_NEGATIVE],
    "warm_start": ["boolean"],
    "momentum": [Interval(Real, 0, 1, closed="both")],
    "nesterovs_momentum": ["boolean"],
    "early_stopping": ["boolean"],
    "validation_fraction": [FRACTION],
    "beta_1": [FRACTION],
    "beta_2": [FRACTION],
    "epsilon": [POSITIVE],
    "n_iter_no_change": [COUNT, Options(Real, {np.inf})],
    "max_fun": [COUNT],
    "dropout": [FRACTION],
    "input_dropout": [FRACTION],
    "weight_decay": [NOT_NEGATIVE],
    "max_norm": [POSITIVE, None],
    "monitor": [StrOptions({"score", "loss"})],
    "scaling": [StrOptions({"standard", "max"}), None],
    "n_models": [COUNT],
    **COMMON,
}

PARAMETERS = """\
hidden_layer_sizes : array-like of int, default=(100,)
    The width of each hidden layer.
activation : {"identity", "logistic", "tanh", "relu", "leaky_relu", "gelu", "silu"}, default="relu"
    The hidden layers' activation. The leak is 0.01, and GELU is the exact form.
solver : {"adam", "sgd", "lbfgs"}, default="adam"
    "lbfgs" takes the whole data set as one batch, and suits small ones.
alpha : float, default=0.0001
    The L2 penalty on weights. It is divided by the batch's total sample weight.
batch_size : int or "auto", default="auto"
    Rows in a step. "auto" is 200, or all rows if there are fewer.
learning_rate : {"constant", "cosine", "invscaling", "adaptive"}, default="constant"
    "cosine" falls to zero over `max_iter` epochs, which only early stopping cuts short; in
    `partial_fit` it is constant. The last two apply only to "sgd": "invscaling" divides by
    (rows seen + 1) ** `power_t`, and "adaptive" divides by 5 whenever training would stop.
learning_rate_init : float, default=0.001
    The first learning rate.
power_t : float, default=0.5
    The exponent of "invscaling".
max_iter : int, default=200
    The most epochs, or iterations of "lbfgs".
shuffle : bool, default=True
    Whether each epoch takes the rows in a new order.
random_state : int, RandomState or None, default=None
    Seeds the initial weights, the validation split, the shuffles and dropout.
tol : float, default=1e-4
    The least change in the watched value that counts as an improvement.
verbose : bool, default=False
    Whether to print a line for each epoch.
warm_start : bool, default=False
    Whether `fit` starts from the current weights.
momentum : float, default=0.9
    The momentum of "sgd".
nesterovs_momentum : bool, default=True
    Whether that momentum is Nesterov's.
early_stopping : bool, default=False
    Whether to watch a validation set, not the training loss, and keep the best epoch's weights.
validation_fraction : float, default=0.1
    The share of rows that early stopping holds out, unless `fit` is given `X_val`.
beta_1, beta_2, epsilon : float, default=0.9, 0.999, 1e-8
    Adam's constants.
n_iter_no_change : int, default=10
    Training stops after more than this many epochs with no improvement. `np.inf` never stops it.
max_fun : int, default=15000
    The most evaluations of the loss by "lbfgs".
dropout : float, default=0.0
    The share of each hidden layer's units dropped in training.
input_dropout : float, default=0.0
    The share of features dropped in training.
weight_decay : float, default=0.0
    Decoupled decay, as in AdamW: each step multiplies weights by 1 - rate * `weight_decay`.
max_norm : float or None, default=None
    The largest norm of a hidden unit's incoming weights, enforced after each step.
monitor : {"score", "loss"}, default="score"
    What early stopping watches on the validation set.
scaling : {"standard", "max"} or None, default=None
    Scales features as they are read, with no copy of X. "standard" gives each mean 0 and
    deviation 1; "max" divides all by the largest magnitude, which suits pixels. With either,
    squared-error targets are standardised for training too. The scales come from the first fit,
    so the first call of `partial_fit` should bring enough rows to judge them by.
n_models : int, default=1
    More than 1 trains an ensemble: that many networks at once, each with a seed of its own, whose
    predictions are averaged. One that diverges is left out, with a warning.
device : {"auto", "cpu", "cuda", "cuda:N", "reference"}, default="auto"
    "auto" takes a GPU if there is one and the job is worth the second that CUDA needs to start.
precision : {"auto", "float64", "float32", "tf32", "bf16"}, default="auto"
    "auto" is the type of X on the CPU, TF32 on a GPU, and float64 for "lbfgs" and "reference".
max_data_memory : int or None, default=None
    The most bytes of training data to hold at once. Larger data streams, in shuffled blocks.
"""

ATTRIBUTES = """\
coefs_, intercepts_ : list of ndarray
    Each layer's weights, (inputs, outputs), and biases. Changing or assigning them takes effect.
estimators_ : list
    An ensemble's members, which have the weights, scales and validation records in its place. Its
    own losses are their means, and its `n_iter_` their largest.
engine_ : {"reference", "cpu", "cuda-graph", "cuda-resident"}
    The engine that trained the model.
loss_ : float
    The last epoch's mean training loss, with the L2 penalty.
loss_curve_ : list of float
    That loss for each epoch. "lbfgs" does not set this or the next five.
best_loss_ : float or None
    Its lowest value; None under early stopping.
validation_scores_, validation_loss_curve_ : list of float or None
    Each epoch's score and mean loss on the validation set, if there is one.
best_validation_score_, best_validation_loss_ : float or None
    Under early stopping, those of the epoch whose weights were kept.
feature_mean_, feature_scale_ : ndarray or None
    With `scaling`, the first layer sees (X - `feature_mean_`) / `feature_scale_`.
n_iter_ : int
    Epochs, or iterations of "lbfgs", in the last call.
t_ : int
    Training rows seen in all.
n_layers_, n_outputs_, n_features_in_ : int
    The number of layers, counting the input; and the widths of the last and the first.
feature_names_in_ : ndarray of str
    The column names, if X had them.
out_activation_ : {"softmax", "logistic", "identity", "exp"}
    The last layer's activation.
"""
