"""Show a run on the Dask dashboard: its stages as spans, and its progress on a page and in Prometheus."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import urljoin
from weakref import WeakSet

from distributed import Client, Scheduler, SchedulerPlugin, span
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pvdask.parallel import progress

_SEND_EVERY_SECONDS = 0.5
_ANSWER_SECONDS = 2
Status = dict[str, Any]
_Solve = list[tuple[int, float]]
_MOST_STAGES = 12
_MOST_SOLVES = 10
_MOST_POINTS = 200
_MOST_SCORES = 40
PAGE = "pvdask"
_ENDED_RUNS_KEPT = 5


@contextmanager
def dashboard(client: Client) -> Iterator[None]:
    """Nothing that goes wrong with the dashboard stops the run."""
    with ExitStack() as stack:
        stack.enter_context(progress.listening(_Spans()))
        if _install(client):
            stack.enter_context(_reporting(client))
        yield


class _Spans(progress.Listener):
    def enclosing(self, name: str) -> AbstractContextManager[Any]:
        return span(name)


def _install(client: Client) -> bool:
    try:
        client.register_plugin(Board())
        if client.sync(client.scheduler.pvdask_has_page):
            progress.note(f"This run's page: {urljoin(client.dashboard_link, PAGE)}")
    except Exception as error:
        progress.note(f"The dashboard cannot show this run ({type(error).__name__}: {error}).")
        return False
    return True


@contextmanager
def _reporting(client: Client) -> Iterator[None]:
    """Reports go from a thread of their own, so that a solver never waits for one."""
    recorder, over = Recorder(), threading.Event()

    def send() -> None:
        with suppress(Exception):
            report = {"run": client.id, "status": recorder.status()}
            client.sync(client.scheduler.pvdask_report, **report, callback_timeout=_ANSWER_SECONDS)

    def keep_sending() -> None:
        send()
        while not over.wait(_SEND_EVERY_SECONDS):
            send()
        send()

    sender = threading.Thread(target=keep_sending, name="pvdask-dashboard", daemon=True)
    sender.start()
    try:
        with progress.listening(recorder):
            yield
        recorder.state = "finished"
    except BaseException:
        recorder.state = "failed"
        raise
    finally:
        over.set()
        sender.join(_ANSWER_SECONDS)


class Recorder(progress.Listener):
    """Summarises a run for the scheduler, in plain values and in bounded space."""

    def __init__(self) -> None:
        self.state = "running"
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._stages: list[dict[str, Any]] = []
        self._step: dict[str, Any] | None = None
        self._round: dict[str, Any] | None = None
        self._rounds = 0
        self._solves: dict[str, deque[_Solve]] = defaultdict(lambda: deque(maxlen=_MOST_SOLVES))
        self._under_way: tuple[str, int] | None = None  # a solver, and its last round in this stage
        self._speeds: list[tuple[float, float]] = []
        self._scores: dict[tuple[str, str], tuple[str, float]] = {}
        self._gate: dict[str, Any] | None = None

    def status(self) -> Status:
        """Times are seconds since the run began. `solves` are the latest of the solver in `round`."""
        with self._lock:
            solves = self._solves[self._round["solver"]] if self._round else deque()
            return {
                "state": self.state,
                "seconds": self._now(),
                "stage": " > ".join(stage["name"] for stage in self._open_stages()),
                "stages": [dict(stage) for stage in self._stages],
                "step": self._step,
                "round": self._round,
                "rounds": self._rounds,
                "solves": [list(solve) for solve in solves],
                "speeds": list(self._speeds),
                "scores": [(*key, *own) for key, own in self._scores.items()][-_MOST_SCORES:],
                "gate": self._gate,
            }

    def stage_started(self, name: str) -> None:
        with self._lock:
            self._under_way = None
            depth = len(self._open_stages())
            ended = [stage for stage in self._stages if stage["ended"] is not None]
            if ended and len(self._stages) >= _MOST_STAGES:
                self._stages.remove(max(ended, key=lambda stage: stage["depth"]))
            self._stages.append({"name": name, "depth": depth, "started": self._now(), "ended": None})

    def stage_ended(self, name: str, seconds: float) -> None:
        with self._lock:
            self._step = self._under_way = None
            if stages := self._open_stages():
                stages[-1]["ended"] = self._now()
                del self._stages[self._stages.index(stages[-1]) + 1 :]  # Its parts are of no more interest.

    def advanced(self, label: str, done: float, total: float) -> None:
        self._step = {"label": label, "share": float(done / total)} if done < total else None

    def round_ended(self, result: progress.Round) -> None:
        latest = {
            "solver": result.solver,
            "index": int(result.index),
            "measure": result.measure,
            "value": float(result.value),
            "rows_per_second": float(result.rows_per_second),
            "goal": None if result.goal is None else float(result.goal),
            "kept_share": None if result.kept_share is None else float(result.kept_share),
        }
        with self._lock:
            before, self._under_way = self._under_way, (result.solver, result.index)
            solves = self._solves[result.solver]
            if before is None or before[0] != result.solver or before[1] >= result.index:
                solves.append([])
            self._round = latest
            self._rounds += 1
            _add(solves[-1], (latest["index"], latest["value"]))
            _add(self._speeds, (self._now(), latest["rows_per_second"]))

    def scored(self, result: progress.Score) -> None:
        with self._lock:
            self._scores[result.target, result.model] = result.metric, float(result.value)

    def gated(self, result: progress.Gate) -> None:
        def values(own: dict[str, Any]) -> list[float | None]:
            found = own["candidate"], own["current"], own.get("constant", own.get("popular"))
            return [None if value is None else float(value) for value in found]

        rows = [(name, own["measure"], values(own)) for name, own in result.scores.items()]
        self._gate = vars(result) | {"scores": None, "rows": rows[:_MOST_SCORES]}

    def _open_stages(self) -> list[dict[str, Any]]:
        return [stage for stage in self._stages if stage["ended"] is None]

    def _now(self) -> float:
        return time.monotonic() - self._began


def _add(points: list[Any], point: Any) -> None:
    """When the list is full, the point whose neighbours are closest makes room."""
    if len(points) >= _MOST_POINTS:
        del points[min(range(1, len(points) - 1), key=lambda i: points[i + 1][0] - points[i - 1][0])]
    points.append(point)


class Board(SchedulerPlugin):
    """Keeps each run's latest status on the scheduler, by the id of its client."""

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
        workers = self._scheduler.workers.values()
        status["threads"] = sum(own.nthreads for own in workers)
        status["busy_threads"] = sum(min(len(own.processing), own.nthreads) for own in workers)
        status["cores_in_use"] = sum(own.metrics.get("cpu", 0) for own in workers) / 100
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
        busy = gauge("busy_threads_ratio", "Share of the workers' threads that have a task")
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
            busy.add_metric([run], status["busy_threads"] / max(status["threads"], 1))
            rounds.add_metric([run], status["rounds"])
            if status["step"]:
                step.add_metric([run, status["step"]["label"]], status["step"]["share"])
            if latest := status["round"]:
                families = {"index": index, "rows_per_second": speed, "kept_share": kept}
                for key, family in (families | {"value": measures.get(latest["measure"])}).items():
                    if family and latest[key] is not None:
                        family.add_metric([run, latest["solver"]], latest[key])
        yield from (seconds, stage, step, busy, rounds, index, *measures.values(), speed, kept)


@cache
def _collector() -> _Metrics:
    """Prometheus has one registry a process, however many schedulers run in it."""
    collector = _Metrics()
    REGISTRY.register(collector)
    return collector
