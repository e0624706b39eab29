"""The one way in to a cluster, whatever its kind."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import dask
from distributed import Client
from distributed.utils import silence_logging_cmgr

from pvdask.exceptions import InputError, RunError, import_extra
from pvdask.parallel import progress
from pvdask.parallel.cluster.address import joined_client
from pvdask.parallel.cluster.local import SILENT, local_client
from pvdask.parallel.cluster.settings import KUBERNETES, LOCAL, ClusterSettings


@contextmanager
def connect(settings: ClusterSettings) -> Iterator[Client]:
    """Yield the active client, with its workers ready. What was started here is removed on leaving."""
    # Dask logs the traceback of every error that it also raises, and a page of warnings on shutdown.
    # Those who have configured its logging want to see them.
    quiet = not dask.config.get("logging", None)
    with ExitStack() as stack:
        if quiet:
            _silence_logs(stack)
        client = stack.enter_context(_client(settings, quiet))
        progress.note(f"Dashboard: {client.dashboard_link}")
        try:
            yield client
        except Exception as error:
            if client.status == "running" or isinstance(error, InputError | RunError):
                raise
            raise RunError(
                "The connection to the Dask scheduler was lost. Once it is back, repeat the command."
            ) from error


def _client(settings: ClusterSettings, quiet: bool) -> AbstractContextManager[Client]:
    if settings.where == LOCAL:
        return local_client(settings, quiet=quiet)
    if settings.where == KUBERNETES:
        import_extra("kr8s", "k8s")
        from pvdask.parallel.cluster.kubernetes.launch import kubernetes_client

        return kubernetes_client(settings)
    return joined_client(settings)


def _silence_logs(stack: ExitStack) -> None:
    stack.enter_context(silence_logging_cmgr(SILENT))
    for logger in map(logging.getLogger, ("asyncio", "bokeh", "tornado", "tornado.application")):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
