"""The users' factors and the holdout exist only on workers, and outlive them."""

import pandas as pd

from pvdask.parallel import progress
from tests.rigs.commands import invoke
from tests.rigs.faults import Moments
from tests.rigs.tastes import tastes


def test_workers_killed_in_a_sweep_and_before_the_holdout_is_written(arena, tmp_path):
    def kill_after(task):
        return lambda: arena.after_task(task, arena.kill_worker)

    tastes(1100, 20).to_csv(tmp_path / "ratings.csv", index=False)
    flags = "fit", tmp_path / "ratings.csv", "--target=all", "--top=2", "--effort=0.05", "--centres=50"
    invoke(arena.cluster, *flags, "--out", tmp_path / "calm")
    moments = Moments({"loss 3": kill_after("draw-factors"), "predict": kill_after("load-ids")})
    with progress.listening(moments):
        invoke(arena.cluster, *flags, "--out", tmp_path / "out")
    assert not moments.waiting
    assert not arena.saboteur.waiting
    for name in ("predictions.parquet", "recommendations.parquet"):
        pd.testing.assert_frame_equal(*(pd.read_parquet(tmp_path / run / name) for run in ("out", "calm")))
