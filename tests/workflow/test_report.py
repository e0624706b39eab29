import copy
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import pvdask
from pvdask.report import charts
from pvdask.report.page import render_report
from pvdask.report.plot import COLOURS, chart
from pvdask.report.wording import percent
from tests.rigs.browser import browser_page

AWKWARD = '"><script>window.ran=1</script><img src=x> {{ 7 * 7 }} é映'


def model(score, **parameters):
    return {
        "score": score,
        "low": score - 0.05,
        "high": score + 0.05,
        "parameters": parameters,
        "seconds": 2.5,
    }


def curve(values):
    return {"rounds": list(range(1, len(values) + 1)), "values": values}


def made_up_metrics(text="Film"):
    """Every optional part is there, and `text` stands wherever users' words can."""
    random = np.random.default_rng(0)
    actual = random.integers(1, 6, 300)
    shared = {
        "title": text,
        "labelled": 1500,
        "held_out": 300,
        "predicted": 4200,
        "chosen": "karma",
        "by_observed": [
            {"from": 4**i, "to": 4 ** (i + 1) - 1, "rows": 75, "score": 0.9 - i / 20, "constant": 1.0}
            for i in range(4)
        ],
        "by_hidden": [
            {
                "hidden": i / 4,
                "entries": 9 - 2 * i,
                "score": 0.8 + i / 25,
                "models": {"constant": 1.0, text: 0.9},
            }
            for i in range(5)
        ],
        "columns": [{"name": f"{text} {i}", "title": text, "importance": 1 / (i + 1)} for i in range(9)],
    }
    rating = shared | {
        "task": "regression",
        "measure": "rmse",
        "models": {"constant": model(1.0), "karma": model(0.8, C=1.5, kernel=text), "sgd": model(0.9)},
        "predicted_vs_actual": {
            "actual": actual.tolist(),
            "predicted": random.normal(2 + actual / 3, 0.4).tolist(),
        },
        "interval": {"level": 0.9, "lower": -1.25, "upper": 1.5},
    }
    label = shared | {
        "task": "classification",
        "measure": "error",
        "models": {"constant": model(0.3), "karma": model(0.35)},
        "confusion": {"classes": [text, "no"], "counts": [[150, 60], [45, 45]]},
    }
    versions = [
        {
            "version": f"v000{number}",
            "created": f"2026-03-0{number}T04:00:00+00:00",
            "current": number == 2,
            "passed_gate": number < 3,
            "fingerprint": "ab12" * 8,
            "scores": {"7": {"measure": "rmse", "candidate": candidate, "current": current}},
        }
        for number, candidate, current in [(1, 0.85, None), (2, 0.8, 0.84), (3, 0.97, 0.81)]
    ]
    gap = {"stage": text, "solver": "exact", "measure": "duality gap", "goal": 1e-3}
    return {
        "format_version": 1,
        "title": text,
        "created": "2026-03-03T05:00:00+01:00",
        "seed": 0,
        "versions": {"pvdask": "1.0"},
        "data": {
            "source": text,
            "simulated": True,
            "credit": text,
            "fingerprint": "ab12" * 8,
            "kind": "ratings",
            "layout": "sparse",
            "rows": 5700,
            "columns": 12,
            "observed": 17100,
            "gaps": {"shares": (random.random((48, 12)) / 2).tolist(), "columns": [text] * 12},
        },
        "targets": {"7": rating, text: label},
        "convergence": [
            gap | curve([0.9 * 0.6**i for i in range(15)]),
            gap | {"values": [0.5, 0.04, 0.003, 0.0], "rounds": [5, 10, 15, 20]},
            gap | curve([0.0]),
            {"stage": text, "solver": "SGD", "measure": "loss"} | curve([0.4, 0.1, -0.02]),
        ],
        "timings": [
            {"stage": "ingest", "seconds": 3.0},
            {"stage": text, "seconds": 75.0, "driver_peak_bytes": 2**28, "worker_peak_bytes": 2**31},
        ],
        "retraining": {"version": "v0003", "promoted": False, "reason": text, "history": versions},
    }


def words(metrics):
    body = render_report(metrics).partition("<body>")[2]
    return " ".join(re.sub(r"<[^>]*>", "", re.sub("</t?d[td]?>", " ", body)).split())


def test_the_page_opens_offline_and_users_text_stays_text(tmp_path):
    file = tmp_path / "report.html"
    file.write_text(render_report(made_up_metrics(AWKWARD)), encoding="utf-8")
    with browser_page() as page:
        page.goto(file.as_uri())
        assert page.title().startswith(AWKWARD)
        assert page.locator("script, img").count() == 0
        assert page.locator(".confusion th").last.inner_text() == "no"
        assert page.locator(".confusion th").nth(1).get_attribute("title") == AWKWARD
        assert page.locator("svg.plot").count() == 9
        assert page.requests == [file.as_uri()]
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(
    "expected",
    [
        "Simulated data",
        "2026-03-03 04:00 UTC",
        "of entries missing 75%",
        "karma has an RMSE of 0.800 on 300 held-out rows, 20% below the constant's 1.000.",
        "an error rate of 0.350 on 300 held-out rows, which is no better than the constant's 0.300.",
        "karma kept 0.800 0.750 to 0.850",
        "karma: C 1.5, kernel Film",
        "Every solve with a goal reached it. A solve that ends at its first measurement has no curve.",
        "90% of the held-out targets lay from 1.25 below their prediction to 1.5 above",
        "Version v0003 was not promoted",
        "v0002 current 2026-03-02 04:00 UTC passed RMSE 0.800 against 0.840",
        "exact, 2 solves",
        "Film 1 min 15 s 256.00 MiB 2.00 GiB",
        "Data: Film",
    ],
)
def test_the_page_says(expected):
    assert expected in words(made_up_metrics())


def test_a_solve_that_stopped_short_is_pointed_out():
    metrics = made_up_metrics()
    metrics["convergence"][0] |= curve([0.5, 0.1])
    assert "1 of 3 solves stopped short of the goal." in words(metrics)


def test_the_optional_parts_may_be_absent():
    metrics = made_up_metrics() | {"convergence": [], "timings": [{"stage": "fit", "seconds": 0.0}]}
    del metrics["retraining"], metrics["data"]["credit"], metrics["data"]["gaps"]["columns"]
    required = ["task", "measure", "labelled", "held_out", "predicted", "chosen", "models"]
    metrics["targets"] = {"all": {key: metrics["targets"]["7"][key] for key in required}}
    metrics["data"]["simulated"] = False
    text = words(metrics)
    assert "300 held-out ratings" in text
    assert not re.search("Simulated|Convergence|Version|peak|None", text)


@pytest.mark.parametrize("stand_in", [None, float("nan"), float("inf"), 0.0, 1e300])
def test_any_measurement_may_be_missing_or_extreme(stand_in):
    def replaced(value, chance):
        if isinstance(value, dict):
            return {key: replaced(item, chance) for key, item in value.items()}
        if isinstance(value, list):
            return [replaced(item, chance) for item in value]
        return stand_in if isinstance(value, float) and random.random() < chance else value

    random = np.random.default_rng(0)
    for chance in [1, *[0.3] * 10]:
        body = render_report(replaced(made_up_metrics(), chance)).partition("<body>")[2]
        assert not re.search(r"\b(None|nan|inf)\b", body)


def test_a_long_run_makes_a_page_of_modest_size():
    metrics = made_up_metrics()
    target = metrics["targets"]["7"]
    target["predicted_vs_actual"] = {key: list(range(5000)) for key in ("actual", "predicted")}
    metrics["targets"] = {str(number): copy.deepcopy(target) for number in range(20)}
    metrics["convergence"] = [metrics["convergence"][0] | curve([0.5] * 2000)] * 100
    assert len(render_report(metrics)) < 1_200_000


def drawn(chart, *data):
    axes = Figure().add_subplot()
    chart.__wrapped__(axes, *data)
    return axes


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=4))
def test_whiskers_stay_in_their_cell_and_in_order(scores):
    target = {"models": dict(enumerate(map(model, scores)))}
    places = [charts.whisker_position(score, target) for score in sorted(scores)]
    assert 0 < places[0] <= places[-1] < 100
    assert places == sorted(places)


@pytest.mark.parametrize("values", [[0.0, 0.0], [1e9, 1e9 + 1], [1e-12, 3e-12], [-1e100, 1e100]])
def test_an_axis_holds_its_values_and_has_distinct_ticks(values):
    axes = drawn(charts.convergence, [{"measure": "loss"} | curve(values)])
    low, high = axes.get_ylim()
    assert all(low < value < high for value in values)
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert 2 <= len(set(labels)) == len(labels)


def test_a_gap_is_drawn_on_a_logarithmic_axis_with_high_values_at_the_top():
    axes = drawn(charts.convergence, [{"measure": "gap", "goal": 0.01} | curve([1, 0.1, 0.01])])
    goal, solve = axes.lines
    first, second, third = axes.transData.transform(solve.get_xydata())[:, 1]
    assert third - second == pytest.approx(second - first)
    assert first > third
    assert goal.get_ydata() == [0.01, 0.01]


def test_the_picture_is_dark_where_entries_are_observed():
    shares = [[1, 1, 0], [0.5, 0, 1]]
    [image] = drawn(charts.gaps, {"shares": shares}).images
    np.testing.assert_allclose(image.to_rgba(image.get_array())[..., 3], shares, atol=0.01)


@pytest.mark.parametrize("text", [AWKWARD, r"$\oops$ and $x^2$", '#1f66b0 id="1.2345" </defs>'])
def test_text_in_a_chart_is_kept_as_it_is(text):
    @chart
    def labelled(axes):
        axes.plot([0, 1])
        axes.set_xlabel(text)

    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        svg = labelled()
    assert text in svg.striptags()
    assert "<script" not in svg


def test_charts_follow_the_theme_and_are_drawn_alike_every_time():
    page = render_report(made_up_metrics())
    assert page == render_report(made_up_metrics())
    body = page.partition("<body>")[2]
    assert not re.search(r"(fill|stroke): #", body)
    assert all(f"--{name}: {colour}" in page for name, colour in COLOURS.items())


def test_matplotlib_is_imported_only_to_draw():
    code = "import sys, pvdask.report.page; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(pvdask.__file__).parents[1])


@pytest.mark.parametrize(
    ("share", "text"), [(0.25, "25%"), (0.9882, "98.8%"), (0.00012, "0.012%"), (1, "100%")]
)
def test_percentages_tell_nearly_all_from_all(share, text):
    assert percent(share) == text
