"""What runs on the scheduler: it keeps each run's latest status, for the page and for Prometheus."""

from collections.abc import Iterator
from functools import cache
from weakref import WeakSet

from distributed import Scheduler, SchedulerPlugin
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pvdask.parallel.cluster.dashboard_status import Status

PAGE = "pvdask"

_ENDED_RUNS_KEPT = 5


class Board(SchedulerPlugin):
    """One serves every run on its scheduler. A run goes by the id of its client."""

    name = "pvdask"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self.runs: dict[str, Status] = {}
        self._scheduler = scheduler
        has_page = any(hasattr(app, "app_paths") for app in scheduler.http_application.applications)
        if has_page:  # Bokeh is slow to import, and loaded already if the scheduler has a dashboard.
            from pvdask.parallel.cluster.dashboard_page import add_page

            add_page(scheduler, PAGE, self.runs)
        scheduler.handlers.update(pvdask_report=self.report, pvdask_has_page=lambda: has_page)
        _collector().boards.add(self)

    def report(self, run: str, status: Status) -> None:
        if run not in self._scheduler.clients:
            return
        self.runs[run] = status
        ended = [name for name, each in self.runs.items() if each["state"] != "running"]
        for name in ended[:-_ENDED_RUNS_KEPT]:
            del self.runs[name]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client in self.runs and self.runs[client]["state"] == "running":
            self.runs[client]["state"] = "disconnected"

    async def close(self) -> None:
        _collector().boards.discard(self)


class _Metrics(Collector):
    """Only runs under way are listed, so that no gauge goes stale."""

    def __init__(self) -> None:
        self.boards: WeakSet[Board] = WeakSet()

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"pvdask_{name}", meaning, labels=["run", *labels])

        seconds = gauge("run_seconds", "Time since the run joined the cluster")
        stage = gauge("stage", "1 for the stage under way", "stage")
        step = gauge("step_done_ratio", "Share of the current step that is done", "step")
        rounds = CounterMetricFamily("pvdask_rounds", "Rounds of all solves so far", labels=["run"])
        index = gauge("round", "Number of the latest round in its solve", "solver")
        speed = gauge("rows_per_second", "Throughput of the latest round", "solver")
        kept = gauge("kernel_blocks_kept_ratio", "Share of the kernel's blocks in workers' memory", "solver")
        measures = {
            "loss": gauge("loss", "Loss after the latest round", "solver"),
            "duality gap": gauge("duality_gap", "Relative duality gap after the latest round", "solver"),
        }
        for run, status in (item for board in self.boards for item in board.runs.items()):
            if status["state"] != "running":
                continue
            seconds.add_metric([run], status["seconds"])
            stage.add_metric([run, status["stage"]], 1)
            rounds.add_metric([run], status["rounds"])
            if status["step"]:
                step.add_metric([run, status["step"]["label"]], status["step"]["share"])
            if latest := status["round"]:
                families = {"index": index, "rows_per_second": speed, "kept_share": kept}
                for key, family in (families | {"value": measures.get(latest["measure"])}).items():
                    if family and latest[key] is not None:
                        family.add_metric([run, latest["solver"]], latest[key])
        yield from (seconds, stage, step, rounds, index, *measures.values(), speed, kept)


@cache
def _collector() -> _Metrics:
    """Prometheus has one registry a process, however many schedulers run in it."""
    collector = _Metrics()
    REGISTRY.register(collector)
    return collector
