"""Fits that take one process's rows. Under mpiexec, it runs some on shards and saves them."""

import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import densekit as dk
from densekit import nn
from densekit._engines import select
from densekit._engines.ranks import shares

RANDOM = np.random.default_rng(0)
X = RANDOM.random((120, 3, 4))
ROWS = X.reshape(120, -1)
#: Sorted, so that no shard has every class.
Y = np.sort(RANDOM.integers(4, size=120))
WEIGHTS = RANDOM.random(120) * (np.arange(120) % 7 > 0)
#: For batches of 24, which they divide evenly, and of 25, which they do not.
SHARDS = {1: [120], 2: [80, 40], 3: [60, 50, 10]}
PLAIN = {"batch_size": 25, "shuffle": False, "random_state": 0}


def classifier(rows, **on):
    model = dk.MLPClassifier((7, 5), max_iter=3, dropout=0.2, input_dropout=0.1, **PLAIN | on)
    model.set_params(class_weight="balanced", scaling="standard", max_norm=0.8, weight_decay=0.1)
    model.fit(ROWS[rows], Y[rows], WEIGHTS[rows], X_val=ROWS[rows], y_val=Y[rows])
    return [*model.coefs_, *model.intercepts_, model.loss_curve_, model.validation_loss_curve_]


def regressor(rows, **on):
    model = dk.MLPRegressor(solver="sgd", max_iter=3, scaling="max", n_models=2, **PLAIN | on)
    y = 50 * ROWS[rows, :2]
    member = model.fit(ROWS[rows], y, X_val=ROWS[rows], y_val=y).estimators_[1]
    return [model.partial_fit(ROWS[rows], y).predict(ROWS), member.validation_scores_, member.t_]


def tiny_batches(rows, **on):
    model = dk.MLPClassifier((4,), max_iter=1, **PLAIN | on | {"batch_size": 2})
    return [*model.fit(ROWS[rows], Y[rows]).coefs_, model.loss_]


def sequences(rows, **on):
    first = nn.Embedding(9, 5, embeddings_regularizer=nn.L1(0.01))
    layers = [first, nn.LayerNormalization(), nn.Dropout(0.2), nn.Dense(4, "softmax", False)]
    model = nn.Sequential(layers, random_state=0, **on)
    model.compile("adamw", "sparse_categorical_crossentropy", ["accuracy"])
    x, y, mask = (9 * X[rows, 0]).astype(int), (4 * X[rows, 1]).astype(int), X[rows, 2] > 0.3
    held = x, y, None, mask
    history = model.fit(x, y, 25, 2, 0, validation_data=held, shuffle=False, mask=mask)
    return [*model.weights, *history.history.values()]


def pooled(rows, **on):
    layers = [nn.Dense(5, "tanh"), nn.GlobalAveragePooling1D(), nn.Dropout(0.3), nn.Dense(1)]
    model = nn.Sequential(layers, random_state=0, **on)
    model.compile("rmsprop", "mse")
    history = model.fit(X[rows], Y[rows], 25, 2, 0, sample_weight=WEIGHTS[rows], shuffle=False)
    return [*model.weights, history.history["loss"]]


def contrastive(rows, **on):
    model = dk.RBM(5, visible="gaussian", method="cd", k=2, momentum=0.5, l1=0.01, **PLAIN | on)
    model.set_params(sparsity_target=0.2, n_iter=2).fit(ROWS[rows], sample_weight=WEIGHTS[rows])
    return [model.components_, model.intercept_hidden_, model.intercept_visible_]


def persistent(rows, **on):
    model = dk.RBM(5, n_iter=2, binarize=True, **PLAIN | on | {"batch_size": 24}).fit(ROWS[rows])
    return [model.partial_fit(ROWS[rows]).components_, model.h_samples_]


EXACT = {f.__name__: f for f in (classifier, regressor, tiny_batches, sequences, pooled)}
EXACT |= {"contrastive": contrastive, "persistent": persistent}


def as_one_process(name, size, **on):
    """The same program, on the rows in the order of the ranks' batches."""
    counts, batch = SHARDS[size], {"tiny_batches": 2, "persistent": 24}.get(name, 25)
    ends = shares(np.arange(0, 120 + batch, batch).clip(max=120), counts)
    ends += np.cumsum([0, *counts[:-1]])[:, None]
    spans = np.stack([ends[:, :-1].T.ravel(), ends[:, 1:].T.ravel()], axis=1)
    return EXACT[name](np.concatenate([np.arange(*span) for span in spans]), **on)


def free_running(rows, folder, **on):
    """With shuffles and no seeds, all the ranks must still learn, and end alike."""
    shifted, results = ROWS + np.eye(12)[Y], {}
    mlp = dk.MLPClassifier((16,), batch_size=16, learning_rate_init=0.02, max_iter=25, **on)
    mlp.set_params(early_stopping=True, validation_fraction=0.25, monitor="loss", verbose=True)
    results["mlp"] = mlp.fit(shifted[rows], Y[rows]).predict_proba(shifted)
    frame = pd.DataFrame({"x": shifted[:, 0], "word": np.array(list("abcd"))[Y]})
    table = dk.TabularClassifier((8,), n_models=2, max_iter=25, batch_size=32, **on)
    results["table"] = (
        table.set_params(learning_rate_init=0.03).fit(frame[rows], Y[rows]).predict_proba(frame)
    )
    model = nn.Sequential([nn.Dense(4, "softmax")], **on)
    model.compile(nn.Adam(0.1), "sparse_categorical_crossentropy")
    callbacks = [nn.ModelCheckpoint(folder / f"from-{rows.start}")]
    callbacks += [nn.EarlyStopping("loss", 10, 8)] * (rows.start > 0)
    results["epochs"] = model.fit(shifted[rows], Y[rows], 16, 50, 0, callbacks).epoch
    model.train_on_batch(shifted[rows], Y[rows])
    results["sequential"] = model.predict(shifted)
    tempered = dk.RBM(4, method="pt", n_temperatures=3, batch_size=24, n_iter=2, **on)
    results["chains"] = tempered.fit(ROWS[rows]).h_samples_
    return results


def refusals(rows, **on):
    normalised = nn.Sequential([nn.BatchNormalization(), nn.Dense(1)], **on)
    normalised.compile("sgd", "mse")
    fits = [
        dk.MLPClassifier(solver="lbfgs", **on).fit,
        dk.MLPClassifier((3 + rows.start,), **on).fit,
        dk.MLPClassifier(batch_size=3 + rows.start, **on).fit,
        dk.GridSearchCV(dk.MLPClassifier(), {}).fit,
        dk.DBNClassifier(**on).fit,
        dk.RBM(rng="taus-clcg4", **on).fit,
        dk.RBM(n_chains=1, **on).fit,
        normalised.fit,
    ]
    messages = []
    for fit in fits:
        try:
            fit(ROWS[rows], Y[rows])
        except ValueError as error:
            messages.append(str(error))
    return messages


def lopsided(rows, **on):
    """Rank 0 alone scores rows, and the other's shard has one row of a class."""
    machine = dk.RBM(3, n_iter=1, **on).fit(ROWS[rows])
    scores = [] if rows.start else machine.score_samples(ROWS > 0.5)
    y = np.arange(120) % 40 < np.where(np.arange(120) < 80, 20, 1)
    model = dk.MLPClassifier((3,), early_stopping=True, max_iter=2, **on).fit(ROWS[rows], y[rows])
    return len(scores), model.n_iter_


def stray(rows, **on):
    return classifier(rows, **on) if rows.start else None


def resumed(rows, folder, **on):
    """Each fit, unbroken and then from a checkpoint in its middle."""
    from densekit._engines.ranked import Ranked
    from densekit._io import model_file

    Ranked.steps_per_call, write, copies = lambda *_: 2, model_file.write, []
    model_file.write = lambda path, given: (write(path, given), copies.append(path.read_bytes()))
    results = []
    for name in ("classifier", "sequences", "persistent"):
        copies.clear()
        with dk.Checkpoint(folder / name, seconds=0):
            results.append(EXACT[name](rows, **on))
        if copies:
            (folder / name).write_bytes(copies[len(copies) // 2])
        with dk.Checkpoint(folder / name, resume=True):
            results.append(EXACT[name](rows, **on))
    return results, len(copies)


def _emulate(folder):
    from densekit._engines.cuda.engine import CudaEngine
    from tests import emulator

    folder.mkdir()
    device = emulator.Device(folder)
    select.open_engine = lambda network, _, precision: CudaEngine(network, precision, device)


def main(folder, device, *names):
    warnings.simplefilter("ignore")
    results, folder = {}, Path(folder)
    with dk.DataParallel() as ranks:
        first = sum(SHARDS[ranks.size][: ranks.rank])
        rows = slice(first, first + SHARDS[ranks.size][ranks.rank])
        if device == "emulated":
            _emulate(folder / f"kernels-{ranks.rank}")
        on = {"device": device.replace("emulated", "cpu"), "precision": "float64"}
        for name in names:
            if name == "failure" and ranks.rank == 1:
                raise KeyError("the disk caught fire")
            given = [folder] * (name in ("free_running", "resumed"))
            results[name] = globals().get(name, classifier)(rows, *given, **on)
    (folder / f"{ranks.rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
