"""What metrics.json keeps of a run's progress: convergence, and time and peak memory by stage."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from pvdask.parallel import progress

_SAMPLE_SECONDS = 0.5


class Recorder(progress.Listener):
    def __init__(self) -> None:
        self.timings: list[dict[str, Any]] = []
        self.convergence: list[dict[str, Any]] = []
        self._stages: list[str] = []
        self._peaks = {"driver_peak_bytes": 0, "worker_peak_bytes": 0}
        self._worker_bytes = 0
        self._last_round: tuple[str, int] = ("", 0)

    def stage_started(self, name: str) -> None:
        if not self._stages:
            self._peaks = dict.fromkeys(self._peaks, 0)
        self._stages.append(name)
        self._last_round = ("", 0)

    def stage_ended(self, name: str, seconds: float) -> None:
        self._stages.pop()
        if not self._stages:
            self._raise_peaks()
            self.timings.append({"stage": name, "seconds": seconds, **self._peaks})

    def round_ended(self, result: progress.Round) -> None:
        solver, index = self._last_round
        if solver != result.solver or index >= result.index:
            about = {"solver": result.solver, "measure": result.measure, "goal": result.goal}
            self.convergence.append({"stage": ": ".join(self._stages), **about, "rounds": [], "values": []})
        self.convergence[-1]["rounds"].append(result.index)
        self.convergence[-1]["values"].append(float(result.value))
        self._last_round = result.solver, result.index

    @contextmanager
    def watching_memory(self, client: Any) -> Iterator[None]:
        """Resident memory, sampled: the driver's, and that of the fullest worker."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                # A lost scheduler is for the run itself to report.
                with suppress(Exception):
                    workers = client.scheduler_info(n_workers=-1)["workers"].values()
                    self._worker_bytes = max(worker["metrics"]["memory"] for worker in workers)
                self._raise_peaks()

        threading.Thread(target=watch, name="pvdask-memory", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _raise_peaks(self) -> None:
        now = {
            "driver_peak_bytes": psutil.Process().memory_info().rss,
            "worker_peak_bytes": self._worker_bytes,
        }
        self._peaks = {name: max(peak, now[name]) for name, peak in self._peaks.items()}
