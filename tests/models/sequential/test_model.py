"""How a `Sequential` is built, fed, watched and stored, and what it refuses."""

import copy
import json
import pickle
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import densekit as dk
from densekit import nn
from densekit._plan import primitives as op
from densekit._plan.backprop import training_plan
from tests.models.sequential.cases import CASES

X = np.random.default_rng(0).random((40, 2))
Y = (X[:, 0] > 0.5).astype(int)
pytestmark = pytest.mark.filterwarnings("error")


def small(*layers, loss="sparse_categorical_crossentropy", optimizer="adam", **choice):
    layers = layers or (nn.Input(2), nn.Dense(8, "tanh"), nn.Dense(2, "softmax"))
    model = nn.Sequential(layers, random_state=0, **choice)
    model.compile(optimizer, loss, ["accuracy"])
    return model


def assert_same_weights(a, b):
    for ours, theirs in zip(a.weights, b.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_batch_normalisation_with_one_row_left_over(device):
    model = small(nn.Dense(5), nn.BatchNormalization(), nn.Dense(2, "softmax"), device=device)
    assert np.isfinite(model.fit(X[:9], Y[:9], 4, epochs=3, verbose=0).history["loss"]).all()
    assert all(np.isfinite(w).all() for w in model.weights)
    assert model.engine_.startswith(device)


def test_a_mask_of_the_wrong_shape_names_both():
    with pytest.raises(ValueError, match=r"\(2, 7\), but x has \(2, 3, 1\)"):
        nn.Sequential([nn.Dense(1)]).predict(np.zeros((2, 3, 1)), mask=np.ones((2, 7)))


def test_a_split_that_holds_out_a_whole_class_warns():
    labels = np.repeat([0, 1], [33, 7])
    with pytest.warns(UserWarning, match=r"classes \[1\] are held out whole"):
        small().fit(X, labels, validation_split=0.2, verbose=0)
    weights = np.linspace(0, 1, 40)
    split, given = small(), small()
    logs = split.fit(X, Y, sample_weight=weights, validation_split=0.2, verbose=0).history
    held = X[32:], Y[32:], weights[32:]
    assert (
        logs
        == given.fit(
            X[:32], Y[:32], sample_weight=weights[:32], validation_data=held, verbose=0
        ).history
    )
    assert [logs["val_loss"][0], logs["val_accuracy"][0]] == given.evaluate(
        *held[:2], sample_weight=held[2]
    )


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.masked])
def test_values_in_masked_steps_change_nothing(name, device):
    case, results = CASES[name], []
    mask = case.arrays["mask"]
    for junk in (None, np.nan, -1e30):
        arrays = dict(case.arrays)
        for key in ("x", "y") if junk else ():
            if key == "x" or name in ("tagged", "formula"):
                arrays[key] = arrays[key].astype(float)
                arrays[key][~mask] = junk
        model = case.model(device=device)
        model.fit(**arrays, batch_size=4, verbose=0)
        results.append(
            [*model.weights, model.predict(arrays["x"], mask=mask), model.evaluate(**arrays)]
        )
    np.testing.assert_equal(results[1], results[0])
    np.testing.assert_equal(results[2], results[0])


@pytest.mark.parametrize("joining", [nn.Flatten, nn.GlobalAveragePooling1D])
def test_a_sample_whose_only_step_is_masked_is_still_a_sample(joining, device):
    model = nn.Sequential([joining(), nn.Dense(1, bias_initializer=3)], device=device)
    model.compile(loss="mae")
    x, mask = np.zeros((2, 1, 4)), [[False], [True]]
    assert model.predict(x, mask=mask).tolist() == [[3], [3]]
    assert model.train_on_batch(x, [0, 2], mask=mask) == 2


def test_japanese_vowels(data_folder, monkeypatch):
    from benchmarks.quality import vowels

    monkeypatch.setenv("DENSEKIT_DATA", str(data_folder))
    assert float(vowels("cpu").split()[2].rstrip("%,")) >= 95


def test_sequences_of_any_length_and_zeros_as_padding(device):
    layers = nn.Embedding(9, 4, mask_zero=True), nn.GlobalAveragePooling1D(), nn.Dense(1)
    model = nn.Sequential(layers, device=device)
    np.testing.assert_allclose(model.predict([[3, 5, 0, 0]]), model.predict([[3, 5]]), 1e-6)
    for bad in ([[9]], [[-1]], [[0.5]]):
        with pytest.raises(ValueError, match="'embedding' takes whole numbers from 0 to 8"):
            model.predict(bad)


def test_a_sequential_lowers_to_the_estimator_s_plan():
    model = small(
        nn.Input((1, 2)), nn.Flatten(), nn.Dense(8), nn.Activation("relu"), nn.Dense(3, "softmax")
    )
    estimator = dk.MLPClassifier((8,))
    estimator.out_activation_ = "softmax"
    stack = model._samples(X[:, None], None).lowered.stack("softmax")
    ours, theirs = (training_plan(n, 4, "adam") for n in (stack, estimator._network((2, 8, 3))))
    assert ours.primitives == theirs.primitives


def test_backpropagation_stops_below_the_lowest_trainable_layer(device):
    model = small(*(nn.Dense(3, "gelu") for _ in range(3)), nn.Dense(2, "softmax"), device=device)
    model.build((None, 2))
    model.layers[0].trainable = model.layers[2].trainable = False
    before = model.get_weights()
    model.fit(X, Y, verbose=0)
    changed = [(a != b).any() for a, b in zip(before, model.weights, strict=True)]
    assert changed == [False, False, True, True] * 2
    plan = training_plan(model._samples(X, None).lowered.stack("softmax"), 4, "adam")
    assert [p.layer.index for p in plan.primitives if isinstance(p, op.Backward)] == [3, 2]


def test_every_way_of_feeding_batches_gives_one_model(device):
    spans = [slice(0, 16), slice(16, 32), slice(32, 40)]
    batches = [(X[span], Y[span]) for span in spans]

    def reusing_one_buffer():
        for _ in range(2):
            for x, y in batches:
                shared[: len(x)] = x
                yield shared[: len(x)], y

    shared, wanted = np.empty((16, 2)), small(device=device, precision="float64")
    wanted.fit(X, Y, 16, epochs=2, shuffle=False, verbose=0)
    for feed in (
        lambda m: m.fit(batches, epochs=2, verbose=0),
        lambda m: m.fit(reusing_one_buffer(), epochs=2, steps_per_epoch=3, verbose=0),
        lambda m: m.fit(batches, epochs=3, steps_per_epoch=2, verbose=0),
        lambda m: m.fit(X, Y, 16, epochs=3, steps_per_epoch=2, shuffle=False, verbose=0),
        lambda m: [m.train_on_batch(*batch) for batch in batches * 2],
        lambda m: m.fit(sparse.csr_array(X), pd.Series(Y), 16, 2, 0, shuffle=False),
    ):
        feed(model := small(device=device, precision="float64"))
        np.testing.assert_allclose(model.predict(X), wanted.predict(X), rtol=1e-9)
    assert wanted.evaluate(batches) == pytest.approx(wanted.evaluate(X, Y))
    np.testing.assert_allclose(wanted.predict(iter(batches)), wanted.predict(X))
    logs = wanted.fit(
        batches, validation_data=cycle(batches), validation_steps=3, verbose=0
    ).history
    assert logs["accuracy"] == logs["val_accuracy"] == wanted.evaluate(X, Y)[1:]
    with pytest.warns(UserWarning, match="ran out of batches before epoch 2"):
        assert wanted.fit(iter(batches), epochs=2, verbose=0).epoch == [0]


def test_class_weights_are_sample_weights():
    by_class, by_row = small(), small()
    by_class.fit(X, Y, class_weight={1: 3}, verbose=0)
    by_row.fit(X, Y, sample_weight=1 + 2 * Y, verbose=0)
    assert_same_weights(by_class, by_row)


def test_early_stopping_and_checkpoints_keep_the_best_epoch(device, tmp_path, capsys):
    model = small(optimizer=nn.Adam(0.05), device=device)
    stopping = nn.EarlyStopping(patience=3, restore_best_weights=True)
    saving = nn.ModelCheckpoint(tmp_path / "best/{epoch}.safetensors", save_best_only=True)
    logs = model.fit(X, Y, 8, 50, callbacks=[stopping, saving], validation_data=(X, 1 - Y)).history
    best = np.argmin(logs["val_loss"])
    assert len(logs["loss"]) == best + 4 < 50
    assert model.evaluate(X, 1 - Y)[0] == pytest.approx(logs["val_loss"][best], rel=1e-2)
    assert_same_weights(dk.load(tmp_path / f"best/{best + 1}.safetensors"), model)
    assert "Epoch 1/50" in capsys.readouterr().out
    with pytest.raises(ValueError, match="watches 'val_loss', but only loss, accuracy are logged"):
        model.fit(X, Y, callbacks=[nn.EarlyStopping()], verbose=0)


def test_a_callback_sees_and_steers_training(device):
    class Steering(nn.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[0].kernel = np.full((2, 8), 0.5 + epoch)

        def on_batch_end(self, batch, logs=None):
            seen.append((batch, self.model.layers[0].kernel.mean(), self.model.predict(X).shape))
            self.model.optimizer.learning_rate = 0
            self.model.stop_training = len(seen) == 5

    seen, model = [], small(optimizer=nn.SGD(1.0), device=device)
    assert model.fit(X, Y, 16, 9, 0, [Steering()]).epoch == [0, 1]
    batches, means, shapes = zip(*seen, strict=True)
    assert (batches, set(shapes)) == ((0, 1, 2, 0, 1), {(40, 2)})
    assert means[0] == means[2] != 0.5
    assert means[3:] == (1.5, 1.5)
    halving = nn.LearningRateScheduler(lambda epoch, rate: rate / 2 + 1)
    model.fit(X, Y, epochs=2, callbacks=[halving], verbose=0)
    assert model.optimizer.learning_rate == 1.5


def test_divergence_and_ctrl_c_lose_nothing(device):
    model = small(
        nn.Input(2), nn.Dense(4), nn.Dense(1), loss="mse", optimizer=nn.SGD(1e9), device=device
    )
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="diverged.*Lower learning_rate"):
        model.fit(X, Y, 2, epochs=9, verbose=0)
    assert_same_weights(model, before)

    def interrupted(error):
        yield from [(X, Y), (X[:9], Y[:9])]
        raise error

    for error in (KeyboardInterrupt, OSError):
        model = small(device=device)
        with pytest.raises(error):
            model.fit(interrupted(error), verbose=0)
        assert model._compiled().steps == 1
        assert (model.weights[0] != small().weights[0]).any()


def test_lending_a_layer_leaves_its_model_as_it_was():
    model = small(precision="float64")
    before, names = model.predict(X), [layer.name for layer in model.layers]
    other = nn.Sequential([nn.Input(5), nn.Dense(2), *model.layers])
    assert copy.deepcopy(other).predict(np.ones((1, 5))).shape == (1, 2)
    assert [layer.name for layer in model.layers] == names
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_layer_s_input_may_be_reused_before_backward():
    layer, x = nn.Dense(3), X.copy()
    layer.forward(x)
    x *= 0
    layer.backward(np.ones((40, 3)))
    np.testing.assert_allclose(layer.gradients[0][:, 0], X.sum(axis=0))


def test_metrics_keep_their_names_apart_and_accuracy_needs_a_match():
    model = nn.Sequential([nn.Dense(1, kernel_initializer=0, bias_initializer=50)])
    model.compile(loss="mae", metrics=["accuracy", lambda y, p: 1, lambda y, p: 2])
    assert model.evaluate(X[:2], [2, 4]) == [47, 0, 1, 2]


def test_a_callback_cannot_freeze_a_layer_unnoticed():
    freezing = nn.Callback()
    freezing.on_epoch_end = lambda *_: setattr(freezing.model.layers[0], "trainable", False)
    with pytest.raises(ValueError, match="between two calls of fit"):
        small().fit(X, Y, epochs=2, callbacks=[freezing], verbose=0)


@pytest.mark.parametrize("name", CASES)
def test_files_pickles_and_configurations(name, tmp_path):
    arrays, model = CASES[name].arrays, CASES[name].model()
    model.fit(**arrays, batch_size=4, verbose=0)
    model.save(tmp_path / "model")
    assert b"densekit._" not in pickle.dumps(model)
    copies = dk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    for each in (model, *copies):
        each.fit(**arrays, batch_size=4, verbose=0)
        assert_same_weights(each, model)
    rebuilt = nn.Sequential.from_config(json.loads(json.dumps(model.get_config())))
    rebuilt.set_weights(model.get_weights())
    np.testing.assert_array_equal(rebuilt.predict(arrays["x"]), model.predict(arrays["x"]))


def test_summary_and_weight_layouts():
    lines, model = [], CASES["pooled"].model()
    model.summary(lines.append)
    assert lines[2].split() == [
        "time_distributed",
        "(TimeDistributed)",
        "(None,",
        "5,",
        "17)",
        "68",
    ]
    assert lines[-2:] == ["Trainable params: 138", "Non-trainable params: 34"]
    assert [w.shape for w in model.get_weights()] == [(3, 17), *[(17,)] * 5, (17, 2), (2,)]


@pytest.mark.parametrize(
    ("given", "deviation"),
    [
        ("glorot_uniform", 0.0707),
        ("he_normal", 0.0816),
        ("lecun_uniform", 0.0577),
        ("orthogonal", 0.0577),
        ("uniform", 0.0289),
        (0.5, 0),
        (np.ones, 0),
    ],
)
def test_initialisers(given, deviation):
    model = nn.Sequential([nn.Dense(100, kernel_initializer=given, input_dim=300)], random_state=0)
    assert model.layers[0].kernel.std() == pytest.approx(deviation, rel=0.02)


def test_dropout_on_its_own_drops_the_same_units_both_ways():
    layer, x = nn.Dropout(0.25), np.ones((50, 40), np.float32)
    np.testing.assert_array_equal(layer.forward(x), x)
    out = layer.forward(x, training=True)
    assert (out == 0).mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_allclose(layer.backward(2 * x), 2 * out)
    assert (layer.forward(x, training=True) != out).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: small().predict(np.ones((4, 3))),
            r"'dense' expects .*\(None, 2\), but x has the shape \(4, 3\)",
        ),
        (
            lambda: small(nn.Input(3), nn.Dense(2), nn.Dense(1, input_shape=(5,))),
            r"'dense' expects .*\(None, 5\), but gets \(None, 2\)",
        ),
        (
            lambda: small(nn.Input(3), small().layers[1]),
            r"built for .*\(None, 8\), but gets \(None, 3\)",
        ),
        (
            lambda: small(nn.Input(3), nn.GlobalAveragePooling1D()),
            r"steps, features\), but gets \(None, 3\)",
        ),
        (lambda: small(nn.Input((None, 3)), nn.Flatten()), "needs a fixed shape"),
        (lambda: small(nn.Dense(3), nn.Embedding(4, 2)), "must be the model's first"),
        (lambda: small().fit(X, np.eye(2)[Y]), "Is categorical_crossentropy the loss"),
        (lambda: small().fit(X, Y + 1), "from 0 to 1, but runs from 1 to 2"),
        (lambda: small().fit(X, Y[1:]), r"y has the shape \(39,\)"),
        (lambda: small().fit(X), "y is missing"),
        (lambda: small().fit(X * np.nan, Y), "NaN"),
        (lambda: small().fit(X, Y, sample_weight=-Y), "not negative"),
        (lambda: small().predict([[1, 2], [3]]), "padded to one length"),
        (lambda: small(nn.Dense(2, "relu")).fit(X, Y), 'ends in activation="softmax"'),
        (lambda: small(loss="hinge"), "'hinge' is not a loss"),
        (lambda: small(loss="y_true - y"), "'y' is unknown"),
        (lambda: small(optimizer="lion"), "Use one of: sgd"),
        (
            lambda: small().set_weights([np.ones((2, 8)), np.ones(8), np.ones((2, 8)), np.ones(2)]),
            r"\(8, 2\), not \(2, 8\)",
        ),
        (lambda: nn.Sequential([nn.Dense(1)]).fit(X, Y), "Call compile"),
        (lambda: small(nn.Dense(2, "softmax", trainable=False)).fit(X, Y), "no trainable weights"),
        (lambda: small().fit(X, Y, class_weight={"1": 2}), "keys are classes from 0 to 1"),
        (lambda: small().fit(X, Y, steps_per_epoch=0), "steps_per_epoch must be"),
        (lambda: small().evaluate([(X, Y)], sample_weight=Y), "brings its own"),
        (lambda: nn.Dense(2, "rleu"), "no activation 'rleu'"),
        (lambda: nn.Dropout(1), "under 1"),
        (lambda: nn.Adam(-1), "learning_rate must be"),
        (lambda: nn.Dense(2).backward(X), "Call forward"),
    ],
    ids=range(27),
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:validation_split")
@pytest.mark.parametrize("name", ["pooled", "tagged"])
def test_gpu_arrays_go_in_and_come_out(name):
    torch = pytest.importorskip("torch")
    arrays, models = CASES[name].arrays, [CASES[name].model(device="cuda") for _ in range(2)]
    placed = {key: torch.as_tensor(array, device="cuda") for key, array in arrays.items()}
    for model, given in zip(models, (arrays, placed), strict=True):
        model.fit(**given, batch_size=3, validation_split=0.3, verbose=0)
    result = models[1].predict(placed["x"], mask=placed["mask"])
    np.testing.assert_array_equal(result.cpu(), models[0].predict(arrays["x"], mask=arrays["mask"]))
