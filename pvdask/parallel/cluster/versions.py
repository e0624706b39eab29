"""Tasks travel as pickles and results must not depend on the worker, so all run the same code."""

import sys
from collections.abc import Callable
from importlib import metadata

from distributed import Client

from pvdask.exceptions import InputError

_PACKAGES = ("pvdask", "dask", "distributed", "numpy", "scipy", "numba", "zarr", "pyarrow")
_SCHEDULER_NEEDS = ("Python", "pvdask", "dask", "distributed")


def check_versions(client: Client, remedy: str) -> None:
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
