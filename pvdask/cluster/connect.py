"""The one way in to a cluster, whatever its kind."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dask
from distributed import Client
from distributed.utils import silence_logging_cmgr

from pvdask.cluster.address import joined_client
from pvdask.cluster.local import local_client
from pvdask.cluster.settings import LOCAL, ClusterSettings
from pvdask.core import progress


@contextmanager
def connect(settings: ClusterSettings) -> Iterator[Client]:
    """Yield the active client, with its workers ready. What was started here is removed on leaving."""
    # Dask logs the traceback of every error that it also raises, and a page of warnings on shutdown.
    # Those who have configured its logging want to see them.
    quiet = not dask.config.get("logging", None)
    with ExitStack() as stack:
        if quiet:
            for library in ("distributed", "bokeh", "tornado"):
                stack.enter_context(silence_logging_cmgr(logging.CRITICAL, root=library))
        if settings.where == LOCAL:
            client = stack.enter_context(local_client(settings, quiet=quiet))
        else:
            client = stack.enter_context(joined_client(settings))
        progress.note(f"Dashboard: {client.dashboard_link}")
        yield client
