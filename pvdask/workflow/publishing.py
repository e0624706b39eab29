"""Writing a finished run into its output folder and its registry."""

from pathlib import Path
from typing import Any

from pvdask.io import serialization
from pvdask.io.location import Location
from pvdask.parallel import progress
from pvdask.report.page import render_report
from pvdask.workflow import output
from pvdask.workflow.metrics import as_json
from pvdask.workflow.outcome import Outcome
from pvdask.workflow.retraining import Retraining


def publish(
    outcome: Outcome,
    metrics: dict[str, Any],
    scratch: Path,
    out: Location | None,
    retraining: Retraining | None,
) -> None:
    if retraining:
        version = retraining.reserve(outcome.verdicts)
        metrics["retraining"] = retraining.account(version)
        _write_run(outcome, metrics, scratch, version.location)
        metrics["retraining"] = retraining.publish(version)
        if out:
            copy_run(version.location, out)
            _write_accounts(metrics, out)
    elif out:
        _write_run(outcome, metrics, scratch, out)


def _write_run(outcome: Outcome, metrics: dict[str, Any], scratch: Path, folder: Location) -> None:
    with progress.stage("save"):
        serialization.save(outcome.model, folder / output.MODEL)
        _copy_files(Location.of(scratch), folder, output.RESULT_FILES)
    _write_accounts(metrics, folder)


def _write_accounts(metrics: dict[str, Any], folder: Location) -> None:
    (folder / output.REPORT).write(render_report(metrics).encode(errors="replace"))
    (folder / output.METRICS).write(as_json(metrics))


def copy_run(source: Location, folder: Location) -> None:
    serialization.copy(source / output.MODEL, folder / output.MODEL)
    _copy_files(source, folder, (*output.RESULT_FILES, output.REPORT, output.METRICS))


def _copy_files(source: Location, folder: Location, names: tuple[str, ...]) -> None:
    """A file that this run did not make goes too, or it would pass for this run's."""
    for name in names:
        if (source / name).info():
            (source / name).copy_to(folder / name)
        else:
            (folder / name).remove()
