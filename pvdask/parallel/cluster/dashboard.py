"""Show a run on the Dask dashboard: its stages as spans, and its progress on a page and in Prometheus."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urljoin

from distributed import Client, span

from pvdask.parallel import progress
from pvdask.parallel.cluster.dashboard_plugin import PAGE, Board
from pvdask.parallel.cluster.dashboard_status import Recorder

_SEND_EVERY_SECONDS = 0.5
_ANSWER_SECONDS = 2


@contextmanager
def dashboard(client: Client) -> Iterator[None]:
    """Nothing that goes wrong with the dashboard stops the run."""
    with ExitStack() as stack:
        stack.enter_context(progress.listening(_Spans()))
        if _install(client):
            stack.enter_context(_reporting(client))
        yield


class _Spans(progress.Listener):
    def __init__(self) -> None:
        self._open: list[ExitStack] = []

    def stage_started(self, name: str) -> None:
        self._open.append(ExitStack())
        self._open[-1].enter_context(span(name))

    def stage_ended(self, name: str, seconds: float) -> None:
        if self._open:  # Else the stage began before the cluster did.
            self._open.pop().close()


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
