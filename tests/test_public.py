"""The public surface is deliberate. A later release may add to `public.txt`, but not take from it.

`python -m tests.test_public` writes the file.
"""

import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import typer

import densekit as dk
from densekit import nn, ops
from densekit._cli.main import app

LISTED = Path(__file__).with_name("public.txt")


def called(name, thing):
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return name
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(thing).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def described(name, thing):
    """A class has only the members that are not those of another public one, or of a library."""
    if not inspect.isclass(thing):
        return [called(name, thing)]
    bases = [base for base in thing.__mro__ if base.__module__.startswith("densekit")]
    shared = [base for base in bases[1:] if base.__module__ in ("densekit", "densekit.nn")]
    members = [
        called(member, getattr(thing, member))
        for member in sorted({member for base in bases for member in vars(base)})
        if not re.match(r"_|set_\w+_request", member)
        and not any(getattr(base, member, None) is getattr(thing, member) for base in shared)
    ]
    return [called(name, thing.__init__), *(f"    {member}" for member in members)]


def commands(name, command):
    flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
    yield " ".join([name, *flags])
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", child)


def surface():
    lines = list(commands("densekit", typer.main.get_command(app)))
    for module in (dk, nn, ops):
        for name in sorted(module.__all__):
            lines += described(f"{module.__name__}.{name}", getattr(module, name))
    return lines


def test_the_surface_is_the_one_that_is_listed():
    assert surface() == LISTED.read_text().splitlines()


@pytest.mark.parametrize("module", [dk, nn])
def test_pickles_name_no_private_module(module):
    for thing in (getattr(module, name) for name in module.__all__):
        assert not inspect.isclass(thing) or b"._" not in pickle.dumps(thing)


@pytest.mark.parametrize(
    ("model", "name"), [(dk.BernoulliRBM(), "visible"), (dk.DBNClassifier(), "activation")]
)
def test_what_a_model_fixes_cannot_be_set(model, name):
    with pytest.raises(AttributeError):
        setattr(model, name, "tanh")


def test_an_attribute_that_is_no_argument_changes_nothing():
    X = np.eye(6)
    plain, meddled = (dk.BernoulliRBM(3, random_state=0) for _ in range(2))
    meddled.k, meddled.momentum = 5, 0.9
    np.testing.assert_array_equal(plain.fit(X).components_, meddled.fit(X).components_)


def test_the_base_of_the_layers_is_no_layer():
    with pytest.raises(TypeError, match="only the base"):
        nn.Layer()


def test_a_dbn_says_why_it_has_no_spread():
    model = dk.DBNRegressor((2,), pretrain_iter=0, tol=9).fit(np.eye(4), np.arange(4))
    with pytest.raises(ValueError, match="a DBN is one network"):
        model.predict(np.eye(4), return_std=True)


if __name__ == "__main__":
    LISTED.write_text("\n".join(surface()) + "\n")
