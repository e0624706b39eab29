"""A cluster whose processes a test may kill at chosen moments, and runs of the pipeline on it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import dask
import pytest
from distributed import SchedulerPlugin

from pipelines.netflix import netflix
from pvdask.datasets.simulate import simulate
from pvdask.io.location import Location
from pvdask.parallel import progress
from tests.rigs.programs import ROOT, wait_for
from tests.rigs.runs import assert_same_predictions

SGD = ["--model=sgd", "--alpha=0.01"]
BOTH_SOLVERS = ["--model=sgd", "--model=karma-svr", "--solver=exact", "--kernel=paper"]
BOTH_SOLVERS += ["--degree=1", "--C=0.01", "--epsilon=0.3"]


def ratings(folder, rows, seed=0, columns=8):
    simulate(
        Location.of(folder),
        rows=rows,
        columns=columns,
        ratings=columns * rows * 3 // 4,
        seed=seed,
        overwrite=True,
    )
    return folder


class Saboteur(SchedulerPlugin):
    """Acts the moment that a worker ends a task, when nobody else has the result yet."""

    name = "saboteur"

    def __init__(self):
        self.waiting = {}

    def transition(self, key, start, finish, *arguments, **details):
        for task in list(self.waiting) if (start, finish) == ("processing", "memory") else []:
            if str(key).startswith(task):
                self.waiting.pop(task)(details["worker"])


class Moments(progress.Listener):
    """Acts in the driver, once, when a stage starts or a solver ends a round."""

    def __init__(self, actions):
        self.waiting, self.notes = dict(actions), []

    def stage_started(self, name):
        self.waiting.pop(name, lambda: None)()

    def round_ended(self, result):
        self.stage_started(f"{result.measure} {result.index}")

    def noted(self, text):
        self.notes.append(text)


class Arena:
    def __init__(self, cluster):
        self.cluster, self.saboteur = cluster, Saboteur()
        cluster.scheduler.add_plugin(self.saboteur)

    def resize(self, n_workers):
        self.cluster.scale(n_workers)
        self.cluster.sync(self.cluster._correct_state)
        wait_for(lambda: len(self.cluster.scheduler.workers) == n_workers, f"{n_workers} workers")

    def kill_worker(self, address):
        name = self.cluster.scheduler.workers[address].name
        os.kill(self.cluster.workers[name].pid, signal.SIGKILL)

    def after_task(self, name, action):
        self.saboteur.waiting[name] = action

    def run(self, *flags, at=None):
        """The pipeline in this process, with the actions of `Moments`. Returns its notes."""
        moments = Moments(at or {})
        with progress.listening(moments):
            netflix.main([*self._flags(flags), "--quiet"], standalone_mode=False)
        assert not moments.waiting
        assert not self.saboteur.waiting
        return moments.notes

    @contextmanager
    def configured(self, settings):
        """In this process and on the workers."""
        self.on_workers(lambda: dask.config.set(settings))
        try:
            with dask.config.set(settings):
                yield
        finally:
            self.on_workers(lambda: dask.config.config.pop("pvdask", None))

    def on_workers(self, action):
        def act():
            action()

        with self.cluster.get_client() as client:
            client.run(act)

    def _flags(self, flags):
        return [f"--cluster={self.cluster.scheduler_address}", "--target=1", *map(str, flags)]

    @contextmanager
    def driver(self, *flags):
        """The pipeline in a process of its own."""
        with pipeline(*self._flags(flags)) as process:
            yield process


@contextmanager
def pipeline(*flags):
    """As a terminal starts it, at the head of a process group. It checkpoints every round."""
    process = subprocess.Popen(
        # A shell's background jobs inherit Ctrl-C ignored.
        ["env", "--default-signal=INT", sys.executable, "-m", "pipelines.netflix", *map(str, flags)],
        env=os.environ | {"DASK_PVDASK__CHECKPOINT_INTERVAL": "0s"},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def assert_same_result(out, calm):
    """A model that loses the comparison makes no predictions, so its score is compared too."""

    def scores(folder):
        models = json.loads((folder / "metrics.json").read_text())["targets"]["1"]["models"]
        return {name: model["score"] for name, model in models.items()}

    assert_same_predictions(out, calm)
    assert scores(out) == pytest.approx(scores(calm), abs=1e-7)
