import io

import pytest
from rich.console import Console

from pvdask.cli.terminal import print_scores
from pvdask.formatting import duration
from pvdask.parallel import progress
from pvdask.parallel.progress import Round
from pvdask.parallel.progress_display import Bars, PlainLines, show_progress

AWKWARD = "[red]Up[/] :smile: \x1b[2J"
SPELLED = r"[red]Up[/] :smile: \x1b[2J"


class Screen:
    """A listener on a console that keeps its text, with a clock that the test winds."""

    def __init__(self, kind):
        self.now = 0.0
        self.console = Console(file=io.StringIO(), width=100)
        self.listener = kind(self.console, lambda: self.now)

    def lines(self):
        return self.console.file.getvalue().splitlines()

    def drawn(self):
        with self.console.capture() as capture:
            self.console.print(self.listener.draw())
        return capture.get()


def gap(index, value):
    return Round("exact", index, "duality gap", value, 1e4, goal=1e-4)


def test_a_step_shows_only_once_it_has_lasted_and_tells_the_time_left():
    screen = Screen(Bars)
    screen.listener.stage_started(AWKWARD)
    screen.listener.advanced("parse files", 0, 8)
    screen.now = 0.5
    assert screen.drawn().strip() == ""
    screen.now = 30
    screen.listener.advanced("parse files", 2, 8)
    assert "25%, 1 min 30 s left" in screen.drawn()
    assert SPELLED in screen.drawn()
    for screen.now, status in [(100, "25%, 20 s left"), (130, "25% after 2 min 10 s")]:
        screen.listener.advanced("parse files", 2, 8)
        assert status in screen.drawn()
    screen.listener.advanced("parse files", 8, 8)
    assert "parse files" not in screen.drawn()


def test_a_solver_moves_toward_its_goal_and_a_new_solve_starts_afresh():
    screen = Screen(Bars)
    screen.listener.round_ended(gap(0, 1.0))
    screen.now = 4
    screen.listener.round_ended(gap(5, 1e-2))
    assert "50%, 4 s left" in screen.drawn()
    screen.listener.round_ended(gap(0, 1.0))
    screen.now = 6
    screen.listener.round_ended(gap(1, float("nan")))
    assert " 0%" in screen.drawn()
    screen.listener.round_ended(gap(2, 0.0))
    assert "exact" not in screen.drawn()


@pytest.mark.parametrize(
    "gaps",
    [
        [0.999999**index for index in range(100)],
        [1, *(0.1 * 0.9999**index for index in range(99))],
        [1] + [0.1] * 99,
    ],
    ids=["crawls", "slows", "stalls"],
)
def test_a_solver_that_is_not_getting_there_promises_no_time(gaps):
    screen = Screen(Bars)
    for index, value in enumerate(gaps):
        screen.now = index
        screen.listener.round_ended(gap(index, value))
        assert index < 6 or "left" not in screen.drawn()
    assert "% after 1 min 39 s" in screen.drawn()


def test_a_log_gets_few_plain_lines():
    screen = Screen(PlainLines)
    screen.listener.stage_started("quick")
    screen.listener.stage_ended("quick", 0.2)
    screen.listener.stage_started("ingest")
    for second in range(601):
        screen.now = second
        screen.listener.advanced("parse files", second, 600)
    screen.listener.stage_ended("ingest", 600)
    lines = screen.lines()
    assert 8 < len(lines) < 25
    assert lines[0] == "ingest > parse files: 1% after 7 s"
    assert lines[3].endswith(" left")
    assert lines[-1] == "ingest: 10 min 0 s"


def test_a_log_hears_of_a_long_stage_made_of_short_steps():
    screen = Screen(PlainLines)
    screen.listener.stage_started("search")
    for second in range(10):
        screen.now = second
        screen.listener.advanced("try kernel", 0, 2)
        screen.listener.advanced("try kernel", 2, 2)
    assert screen.lines() == ["search: 7 s so far"]


def test_a_score_that_could_not_be_measured_comes_last(capsys):
    models = {
        "sgd": dict.fromkeys(["score", "low", "high"]),
        "constant": {"score": 2, "low": 1, "high": None},
    }
    target = {"measure": "rmse", "held_out": 1, "chosen": "constant", "models": models}
    print_scores({"data": {"simulated": False}, "targets": {"age": target}})
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[-2:] == ["age 1 * constant RMSE 2.000 n/a", "sgd RMSE n/a n/a"]


@pytest.mark.parametrize(("quiet", "expected"), [(False, SPELLED + "\n"), (True, "")])
def test_notes_stay_text_and_quiet_prints_none(capsys, quiet, expected):
    with show_progress(quiet), progress.stage("fit"):
        progress.note(AWKWARD)
    assert capsys.readouterr() == (expected, "")


def test_the_scores_name_the_film_and_mark_the_chosen_model(capsys):
    models = {
        name: {"score": score, "low": score - 0.1, "high": score + 0.1}
        for name, score in [("constant", 0.9114), ("karma-svr", 0.8312)]
    }
    target = {"title": AWKWARD, "measure": "rmse", "held_out": 1520, "chosen": "karma-svr", "models": models}
    print_scores({"data": {"simulated": True}, "targets": {"1905": target}})
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "simulated" in lines[1]
    assert f"1905 {SPELLED} 1,520 * karma-svr RMSE 0.831 0.731 to 0.931" in lines
    assert "constant RMSE 0.911 0.811 to 1.011" in lines


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.234, "0.23 s"), (9.99, "10 s"), (59.7, "1 min 0 s"), (7300, "2 h 1 min")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
