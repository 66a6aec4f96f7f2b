import pytest

from densekit._models.search import evaluation


@pytest.fixture
def batched(monkeypatch):
    """A list that gets an entry for each fit that is trained together with others."""
    tasks, run_together = [], evaluation.run_together

    def counting(given, *rest):
        run_together((tasks.append(None) or task for task in given), *rest)

    monkeypatch.setattr(evaluation, "run_together", counting)
    return tasks
