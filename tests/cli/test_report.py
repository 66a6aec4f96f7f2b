"""The page, as a browser shows it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cli.tables import QUICK, THOROUGH, customers, write

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"none of {', '.join(BROWSERS)} is installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(run, browser):
    """Runs a command and opens its report, which must ask for nothing else and fit a phone."""
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def show(line):
        result = json.loads(run(f"{line} --report page.html --json").out)
        page.goto(address := Path("page.html").resolve().as_uri())
        assert (requests, complaints) == ([address], [])
        for width in (340, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page, result

    yield show
    page.close()


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def widths(page, selector):
    return [found.bounding_box()["width"] for found in page.locator(selector).all()]


def test_a_classifier_s_page(show, frame):
    page, result = show(f"train customers.csv --target churn --holdout 0.25 {THOROUGH}")
    assert page.title() == "Predicting churn in customers.csv"
    figures = [f"{result[name]:.2%}" for name in ("accuracy", "baseline")]
    assert texts(page, ".figures strong")[:2] == figures
    counts = np.array(texts(page, ".matrix tbody td"), int).reshape(2, 2)
    assert (counts.sum(), counts.trace() / 100) == (100, result["accuracy"])
    assert counts[0].sum() == pytest.approx((frame.churn == "no").sum() / 4, abs=1)
    curves = widths(page, ".curve")
    assert (len(curves), min(curves) > 200, page.locator(".kept").count()) == (4, True, 4)
    names, bars = texts(page, ".importance .name"), widths(page, ".bar i")
    assert (names[:2], set(names[2:])) == (["spend", "plan"], {"joined", "noise"})
    assert bars[0] > bars[1] > 2 * bars[2]
    assert not page.get_by_role("columnheader", name="Recall").is_visible()
    page.get_by_text("Recall and precision by class").click()
    assert page.get_by_role("columnheader", name="Recall").is_visible()


def test_a_regressor_s_page_has_a_residual_for_each_row_inside_the_plot(show, frame):
    page, _ = show(f"train customers.csv --target spend {THOROUGH}")
    assert "Residuals" in texts(page, "h2")
    plot = page.locator("svg:has(.row)").bounding_box()
    dots = [dot.bounding_box() for dot in page.locator(".row").all()]
    assert len(dots) == 40
    for side, size in (("x", "width"), ("y", "height")):
        places = np.array([dot[side] + dot[size] / 2 - plot[side] for dot in dots]) / plot[size]
        assert 0 < places.min() < 0.1 < 0.9 < places.max() < 1


def test_users_text_stays_text(show, frame):
    name, labels = '<i title="a">&amp;' + "w" * 90, {"no": "<b>x</b>", "yes": "=1+1"}
    table = frame.assign(churn=frame.churn.map(labels))
    write(table.rename(columns={"spend": name, "churn": "</title><u>"}), "marked.csv")
    page, _ = show(f"train marked.csv --target </title><u> {QUICK}")
    assert page.title() == page.inner_text("h1") == "Predicting </title><u> in marked.csv"
    assert texts(page, ".matrix tbody th") == ["<b>x</b>", "=1+1"]
    assert name in texts(page, ".importance .name")
    assert page.locator("b, u, i[title], script").count() == 0


def test_many_classes_become_a_picture(show):
    table = customers(1500)
    write(table.assign(churn=[f"band {value // 2:.0f}" for value in table.spend]), "bands.csv")
    page, _ = show(f"train bands.csv --target churn {QUICK}")
    assert widths(page, ".heat")[0] > 300
    assert texts(page, "h3") == ["Commonest mistakes"]


@pytest.mark.parametrize("targets", ["labels", "several labels", "several numbers"])
def test_the_one_column_that_matters_is_found_among_many(show, targets):
    X = np.random.default_rng(0).normal(size=(2000, 100))
    x = X[:, [77, 77]]
    y = {"labels": x[:, 0] > 0, "several labels": x > [0, 0.5], "several numbers": x}[targets]
    np.savez("wide.npz", X=X, y=y)
    page, _ = show("train wide.npz --hidden 16 --epochs 10 --models 2")
    assert texts(page, ".importance .name")[0] == "column 77"
    assert page.locator(".curve").count() >= 2


def test_a_search_lists_its_trials_with_the_best_first(show, frame):
    page, result = show(f"search customers.csv --target churn --trials 3 --cv 2 {QUICK}")
    scores = texts(page, "section:has(h2:has-text('Trials')) td.figure")
    assert (len(scores), scores[0]) == (3, f"{result['cv_score']:.2%}")
    assert scores == sorted(scores, reverse=True)


def test_with_no_rows_held_out_it_says_what_is_missing(show, frame):
    page, result = show(f"train customers.csv --target churn --holdout 0 {QUICK} --epochs 1")
    assert (result["accuracy"], result["baseline"]) == (None, None)
    assert "Confusion matrix" not in texts(page, "h2")
    assert "no rows to score on" in page.inner_text("ul")
