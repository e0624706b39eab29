"""The driver is killed or interrupted, and the same command finishes the job."""

import os
import shutil
import signal

import dask
import psutil
import pytest

from tests.rigs.faults import assert_same_result, pipeline, ratings
from tests.rigs.programs import wait_for


class PowerCut(BaseException):
    pass


def cut_power():
    raise PowerCut


def resumed(notes):
    return [note for note in notes if note.startswith("Resuming")]


def test_a_driver_killed_again_and_again_resumes_to_the_same_result(arena, calm, tmp_path):
    flags = [*calm.flags, f"--out={tmp_path}"]

    def kill_driver_after(task, count):
        def count_down(worker):
            nonlocal count
            count -= 1
            arena.after_task(task, count_down) if count else driver.kill()

        with arena.driver(*flags) as driver:
            arena.after_task(task, count_down)
            output, errors = driver.communicate(timeout=400)
        assert driver.returncode == -signal.SIGKILL, errors
        return resumed(output.splitlines())

    arena.resize(1)  # With more, the two solvers would run side by side, in no fixed order.
    assert kill_driver_after("write-rows", 3) == []
    assert kill_driver_after("multiply-kernel", 20) == []
    assert "dual solve" in kill_driver_after("sgd-epoch", 3)[-1]
    arena.resize(2)
    notes = resumed(arena.run(*flags))
    assert ["karma-svr" in note for note in notes] == [True, False]
    assert_same_result(tmp_path, calm.out)
    assert not (tmp_path / ".checkpoints").exists()


@pytest.mark.parametrize("other", ["settings", "data"])
def test_a_checkpoint_of_another_run_is_never_used(arena, tmp_path, other):
    def run(name, seed=0, data=0, **options):
        source = ratings(tmp_path / "ratings", 3500, data)
        return arena.run(
            f"--source={source}", "--model=sgd", f"--seed={seed}", f"--out={tmp_path / name}", **options
        )

    change = {"seed": 1} if other == "settings" else {"data": 1}
    with dask.config.set({"pvdask.checkpoint-interval": "0s"}), pytest.raises(PowerCut):
        run("out", at={"predict": cut_power})
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    assert resumed(run("out", **change)) == []
    assert not (tmp_path / "out/.checkpoints").exists()
    assert resumed(run("copy"))


@pytest.mark.parametrize("ending", ["Ctrl-C", "kill -9"])
def test_no_process_outlives_a_local_run(tmp_path, ending):
    source = ratings(tmp_path / "ratings", 8000)
    flags = [f"--source={source}", "--target=1", "--workers=2", "--dashboard-address=0", f"--out={tmp_path}"]
    with pipeline(*flags) as driver:
        wait_for(lambda: list(tmp_path.glob("store/*.json")) or driver.poll(), "the store")
        family = psutil.Process(driver.pid).children(recursive=True)
        if ending == "Ctrl-C":
            os.killpg(driver.pid, signal.SIGINT)
        else:
            driver.kill()
        # The pipes close only when every process that holds them has ended.
        errors = driver.communicate(timeout=60)[1]
    assert len(family) >= 2
    assert errors.split() == (["Aborted!"] if ending == "Ctrl-C" else []), errors
    assert driver.returncode == (1 if ending == "Ctrl-C" else -signal.SIGKILL)
    assert not psutil.wait_procs(family, timeout=20)[1]
