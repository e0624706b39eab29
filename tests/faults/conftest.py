from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs.faults import BOTH_SOLVERS, Arena, ratings
from tests.support import worker_cluster


@pytest.fixture(scope="package")
def lasting_arena():
    with worker_cluster(2) as cluster:
        yield Arena(cluster)


@pytest.fixture
def arena(lasting_arena):
    lasting_arena.saboteur.waiting.clear()
    lasting_arena.resize(2)
    return lasting_arena


@dataclass
class Calm:
    flags: list
    out: Path


@pytest.fixture(scope="package")
def calm(lasting_arena, tmp_path_factory):
    """An undisturbed run on two workers, with enough rows for the kernel to be spread over them."""
    folder = tmp_path_factory.mktemp("calm")
    # With fewer columns, SGD's search would leave its rounds nothing to do.
    flags = [f"--source={ratings(folder / 'ratings', 8000, columns=24)}", *BOTH_SOLVERS]
    lasting_arena.resize(2)
    lasting_arena.run(*flags, f"--out={folder}/out")
    return Calm(flags, folder / "out")
