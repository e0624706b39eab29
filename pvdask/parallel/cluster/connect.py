"""Connecting to a cluster of any kind, and checking that it runs the same code as this process."""

import asyncio
import logging
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import metadata
from typing import Any

import dask
from dask.utils import format_bytes
from distributed import Client, Security, comm
from distributed.utils import silence_logging_cmgr
from distributed.versions import VersionMismatchWarning

from pvdask.exceptions import InputError, RunError, import_extra, warn
from pvdask.parallel import progress, tasks
from pvdask.parallel.cluster.local import SILENT, local_client
from pvdask.parallel.cluster.settings import KUBERNETES, LOCAL, ClusterSettings

_ANSWER_SECONDS = 10
# What a worker takes once it has loaded the libraries that a fit needs.
_LEAST_BYTES_TO_FIT = 400 * 2**20
_GIVE_CERTIFICATES = (
    "Name the cluster's files in DASK_DISTRIBUTED__COMM__TLS__CA_FILE, and in "
    "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT and DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY."
)
_PACKAGES = ("pvdask", "dask", "distributed", "numpy", "scipy", "numba", "zarr", "pyarrow")
_SCHEDULER_NEEDS = ("Python", "pvdask", "dask", "distributed")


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


def check_memory_to_fit() -> None:
    """Smaller workers start and ingest, and are then restarted for minutes before anything else gives up."""
    least = min(worker.memory for worker in tasks.workers())
    if least < _LEAST_BYTES_TO_FIT:
        raise InputError(
            f"A worker has {format_bytes(least)} of memory, and needs {format_bytes(_LEAST_BYTES_TO_FIT)} "
            "for a fit's libraries alone. Give each 1GB or more with --memory-limit. In a container, raise "
            "the container's memory too."
        )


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


@contextmanager
def joined_client(settings: ClusterSettings) -> Iterator[Client]:
    address, wanted = settings.where, settings.workers or 1
    if settings.memory_limit or settings.dashboard_address:
        warn(f"The cluster at {address} keeps its own --memory-limit and --dashboard-address.")
    _check_listening(address)
    with open_client(address) as client:
        if len(client.nthreads()) < wanted:
            progress.note(f"Waiting for {wanted} worker(s) at {address}")
        if not wait_until(lambda: len(client.nthreads()) >= wanted, settings.startup_timeout):
            raise RunError(
                f"After {settings.startup_timeout:g} seconds the scheduler at {address} has "
                f"{len(client.nthreads())} of {wanted} workers. Start more with `dask worker {address}`, "
                "lower --workers or raise --startup-timeout."
            )
        check_versions(client, "Install the same versions on every machine.")
        yield client


def open_client(address: str) -> Client:
    try:
        security = Security()
        connection = security.get_connection_args("client")
    except OSError as error:
        raise InputError(
            f"The certificates for TLS cannot be read ({error}). {_GIVE_CERTIFICATES}"
        ) from error
    if address.startswith("tls://") and not connection["ssl_context"]:
        raise InputError(f"{address} needs certificates. {_GIVE_CERTIFICATES}")
    try:
        # Dask's own timeout does not cover a server that accepts the call and says nothing.
        asyncio.run(asyncio.wait_for(_shake_hands(address, connection), _ANSWER_SECONDS))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", VersionMismatchWarning)  # check_versions says it more plainly.
            return Client(address, security=security, timeout=_ANSWER_SECONDS)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"What listens at {address} does not answer as a Dask scheduler ({str(error) or 'timed out'}). "
            "Give --cluster the scheduler's own address, usually port 8786, not its dashboard's."
            + f" {_GIVE_CERTIFICATES}"
            * address.startswith("tls://")
        ) from error


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


async def _shake_hands(address: str, connection: dict[str, Any]) -> None:
    channel = await comm.connect(address, **connection)
    await channel.close()


def _check_listening(address: str) -> None:
    """Fail at once on a refused connection, which Dask would retry for half a minute."""
    try:
        host, port = comm.get_address_host_port(address)
        socket.create_connection((host, port), _ANSWER_SECONDS).close()
    except (ValueError, OverflowError, NotImplementedError) as error:
        raise InputError(
            f"--cluster is {address!r}. Expected a scheduler's address, such as tcp://127.0.0.1:8786."
        ) from error
    except OSError as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {error.strerror or error}. "
            "Start one with `dask scheduler`, or correct --cluster."
        ) from error


def check_versions(client: Client, remedy: str) -> None:
    """Tasks travel as pickles and results must not depend on the worker, so versions must match."""
    report = _reporter()
    here = report()
    try:
        on_scheduler = client.run_on_scheduler(report)
        others = {"the scheduler": {name: on_scheduler[name] for name in _SCHEDULER_NEEDS}}
        others |= {f"worker {address}": found for address, found in client.run(report).items()}
    except (OSError, TypeError, ImportError, AttributeError) as error:
        raise InputError(
            f"The cluster cannot run code sent from here ({error}), so its Python or Dask most likely "
            f"differs from Python {here['Python']} with Dask {here['dask']}. {remedy}"
        ) from error
    for who, found in others.items():
        differences = [
            f"{name} {version} there and {here[name]} here"
            for name, version in found.items()
            if version != here[name]
        ]
        if differences:
            raise InputError(f"Versions differ on {who}: {'; '.join(differences)}. {remedy}")


def _reporter() -> Callable[[], dict[str, str]]:
    """A nested function is pickled whole, so it runs where pvdask is not installed."""

    def report() -> dict[str, str]:
        versions = {"Python": "{}.{}".format(*sys.version_info)}
        for package in _PACKAGES:
            try:
                versions[package] = metadata.version(package)
            except metadata.PackageNotFoundError:
                versions[package] = "absent"
        return versions

    return report
