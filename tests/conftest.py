import gc
import os
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

from pvdask.parallel.cluster.local import LOCAL_CONFIG
from tests.support import need, worker_cluster

_SLOW = {"auto", "cluster", "faults", "karma", "recommender", "workflow", "test_installed.py"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# For clusters in this process. Several stand idle at a time, and should then cost little.
dask.config.set(LOCAL_CONFIG)
dask.config.set(
    {
        "distributed.worker.multiprocessing-method": "forkserver",
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "500ms",
    }
)


@pytest.fixture(autouse=True)
def default_scheduler_is_restored():
    """Default clients that close out of order leave this set, which would fail some later test instead."""
    before = dask.config.get("scheduler", None)
    yield
    assert dask.config.get("scheduler", None) == before


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which are never copied into the project."""
    folder = os.environ.get("PVDASK_TEST_DATA", "")
    need(folder and Path(folder).is_dir(), "set PVDASK_TEST_DATA to the folder of real data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def shared_cluster():
    with worker_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(shared_cluster):
    """An active client on two worker processes that tests share, so do not kill them."""
    with shared_cluster.get_client() as client:
        yield client


def pytest_collection_modifyitems(items):
    """Quick files come last, so that parallel runners end together."""
    items.sort(key=lambda item: item.path.relative_to(Path(__file__).parent).parts[0] not in _SLOW)


def pytest_collection_finish():
    """The libraries' objects last to the end, and need not be searched for garbage again and again."""
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time of day, and parallel runners must agree on tests' names."""
    return argname if isinstance(val, bytes) else None
