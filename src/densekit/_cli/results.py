"""What a training or a search came to, in words and as JSON."""

from dataclasses import dataclass
from typing import Any

from densekit._cli.flags import flag_for
from densekit._cli.problem import Problem
from densekit._cli.scoring import figure_text, measure, score_of, score_text
from densekit._io.tables.source import counted
from densekit._typing import Array


@dataclass(frozen=True)
class Trial:
    #: The arguments that differ from the defaults.
    settings: dict[str, Any]
    #: The mean over the folds, of the accuracy or the RMSE. NaN if a fit failed.
    score: float

    def flags(self) -> str:
        """Those that make `train` fit the same model."""
        words = [
            f"{flag_for(name)} {','.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in self.settings.items()
        ]
        return " ".join(words) or "the defaults"


@dataclass(frozen=True)
class Search:
    #: The best comes first.
    trials: list[Trial]
    folds: int
    seconds: float

    @property
    def defaults(self) -> Trial:
        return next(trial for trial in self.trials if not trial.settings)


@dataclass(frozen=True, eq=False)
class Result:
    problem: Problem
    seconds: float
    search: Search | None
    rows: int
    #: These are on the problem's test rows, if it has any.
    predicted: Array | None = None
    score: float | None = None
    baseline: float | None = None
    baseline_name: str = ""

    @classmethod
    def of(cls, problem: Problem, seconds: float, search: Search | None) -> "Result":
        if problem.test is None:
            return cls(problem, seconds, search, problem.rows)
        (X, y), classes = problem.test, problem.classes
        predicted = problem.model.predict(X)
        (score,) = measure(y, predicted, classes).values()
        guess, name = problem.trivial_guess(len(y))
        baseline = score_of(y, guess, classify=classes is not None)
        return cls(problem, seconds, search, problem.rows, predicted, score, baseline, name)

    @property
    def metric(self) -> str:
        return "rmse" if self.problem.classes is None else "accuracy"

    def figure(self, score: float) -> str:
        return figure_text(self.metric, score)

    def as_json(self) -> dict[str, Any]:
        model = self.problem.model
        result = {
            "engine": model.engine_,
            "seconds": self.seconds,
            "rows": self.rows,
            "epochs": model.n_iter_,
            self.metric: self.score,
            "baseline": self.baseline,
        }
        if search := self.search:
            result |= {
                "seconds": self.seconds + search.seconds,
                "trials": len(search.trials),
                "best": search.trials[0].settings,
                "cv_score": search.trials[0].score,
            }
        return result

    def as_text(self) -> str:
        model = self.problem.model
        epochs = counted(model.n_iter_, "epoch")
        text = f"Trained for {epochs} in {self.seconds:.2f} s on {model.engine_}"
        if self.score is not None and self.baseline is not None:
            text += (
                f"; {self.problem.test_name} {score_text({self.metric: self.score})}, "
                f"against {self.figure(self.baseline)} for {self.baseline_name}"
            )
        if (search := self.search) is None:
            return text
        best = search.trials[0]
        beside = f", against {self.figure(search.defaults.score)} for the defaults"
        return (
            f"Best of {counted(len(search.trials), 'trial')}, in {search.seconds:.2f} s: "
            f"{best.flags()}\nCross-validated {score_text({self.metric: best.score})}"
            f"{beside * bool(best.settings)}\n{text}"
        )
