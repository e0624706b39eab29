import dask
import numpy as np
import pytest

from pvdask.io.location import Location
from pvdask.parallel import checkpoint


class Killed(Exception):
    pass


@pytest.fixture
def folder(tmp_path):
    with dask.config.set({"pvdask.checkpoint-interval": "0s"}):
        yield Location.of(tmp_path / "checkpoints")


def count_in_two_steps(folder, key, dying_at=None):
    """The totals of two solvers that use the same name for their state, and the rounds that it took."""
    rounds = []

    def count(step):
        state = checkpoint.recall("count") or {"total": np.zeros(1)}
        while state["total"][0] < 3:
            if (step, state["total"][0]) == dying_at:
                raise Killed
            state["total"] += 1
            rounds.append(step)
            checkpoint.remember("count", state)
        return float(state["total"][0])

    with checkpoint.keeping(folder, key):
        return [checkpoint.step(step, lambda step=step: count(step)) for step in "ab"], "".join(rounds)


def test_a_run_resumes_inside_the_step_where_it_died(folder):
    with pytest.raises(Killed):
        count_in_two_steps(folder, "key", dying_at=("b", 2))
    assert count_in_two_steps(folder, "key") == ([3, 3], "b")
    assert not folder.exists()


@pytest.mark.parametrize("change", ["key", "version", "damage"])
def test_a_foreign_or_damaged_checkpoint_is_not_used(folder, monkeypatch, change):
    with pytest.raises(Killed):
        count_in_two_steps(folder, "key", dying_at=("b", 2))
    if change == "version":
        monkeypatch.setattr(checkpoint, "__version__", "99")
    for file in folder.files() if change == "damage" else []:
        (folder / file.name).write((folder / file.name).read()[:-1])
    assert count_in_two_steps(folder, "other" if change == "key" else "key") == ([3, 3], "aaabbb")
