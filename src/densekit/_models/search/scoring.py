"""Applies a search's scorer to a trained model. All that knows scorers' insides is here."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sklearn import get_config
from sklearn.metrics import accuracy_score, r2_score
from sklearn.metrics._scorer import _MultimetricScorer, _PassthroughScorer, _Scorer
from sklearn.model_selection._validation import _score

from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.regressor import MLPRegressor
from densekit._models.search.metrics import Truth

ShortCut = Callable[[Truth, Any], float | None]

#: For each kind of model, the metric of its `score` and the short cut to that.
_SHORT_CUTS: list[tuple[Any, Any, ShortCut]] = [
    (MLPClassifier, accuracy_score, Truth.accuracy),
    (MLPRegressor, r2_score, Truth.r2),
]


@dataclass(frozen=True)
class Part:
    """Rows to score on, with the scorer's parameters for them."""

    X: Any
    y: Any
    params: dict[str, Any]

    @cached_property
    def truth(self) -> Truth:
        return Truth(self.y, self.params.get("sample_weight"))


def routing_is_on() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def named_scorers(scorer: Any) -> dict[str, Any] | None:
    """The members of a scorer that was made from a list or a dict."""
    return scorer._scorers if isinstance(scorer, _MultimetricScorer) else None


class Judge:
    """A scorer, with what can be decided about it before the first fit."""

    def __init__(self, scorer: Any, params: dict[str, Any], error_score: Any) -> None:
        self.scorer, self.error_score = scorer, error_score
        self._named = named_scorers(scorer)
        self._members = list(self._named.values()) if self._named else [scorer]
        # Several scorers may each be routed something else.
        self._plain_params = params.keys() <= (set() if self._named else {"sample_weight"})
        self._short_cuts: dict[type, ShortCut | None] = {}
        # A pipeline's own `score` routes metadata to its earlier steps too.
        known = (_Scorer,) if params and routing_is_on() else (_Scorer, _PassthroughScorer)
        #: Whether a pipeline scores what its last step scores on the transformed rows.
        self.sees_last_step_only = all(type(member) in known for member in self._members)

    def failed(self) -> Any:
        """The scores of a fit that failed."""
        return self._for_each_name(self.error_score)

    def score(self, estimator: Any, part: Part) -> Any:
        kind = type(estimator)
        if kind not in self._short_cuts:
            self._short_cuts[kind] = self._find_short_cut(kind)
        if short_cut := self._short_cuts[kind]:
            with suppress(Exception):  # it recurs below, where `error_score` applies
                if (value := short_cut(part.truth, estimator.predict(part.X))) is not None:
                    return self._for_each_name(value)
        return _score(estimator, part.X, part.y, self.scorer, part.params, self.error_score)

    def _for_each_name(self, value: Any) -> Any:
        return dict.fromkeys(self._named, value) if self._named else value

    def _find_short_cut(self, kind: Any) -> ShortCut | None:
        for base, metric, short_cut in _SHORT_CUTS:
            if self._plain_params and issubclass(kind, base) and kind.predict is base.predict:
                default = kind.score is base.score
                if all(_computes(member, metric, default=default) for member in self._members):
                    return short_cut
        return None


def _computes(scorer: Any, metric: Any, *, default: bool) -> bool:
    """Whether `scorer` is `metric` of the predictions. If `default`, the model's `score` is."""
    if type(scorer) is not _Scorer:
        return default and type(scorer) is _PassthroughScorer
    made_from = scorer._score_func, scorer._sign, scorer._response_method
    return made_from == (metric, 1, "predict") and not scorer._kwargs
