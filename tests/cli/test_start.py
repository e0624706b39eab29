import subprocess
import sys

import pytest

from pvdask.cli.main import commands
from tests.support import quick_compiling


@pytest.mark.parametrize(
    "module", ["pvdask", "pipelines.netflix", "pipelines.movielens", "pipelines.jester", "pipelines.mnist"]
)
def test_help_imports_neither_numba_nor_dask(module):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", module, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Example" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numba", "dask", "distributed"}


def test_every_command_shows_an_example():
    for name in commands.list_commands(None):
        assert f"pvdask {name} " in commands.get_command(None, name).help


def test_a_second_run_compiles_nothing(tmp_path):
    program = "import numpy, pvdask; pvdask.karma_kernel(numpy.eye(2), degree=2)"
    environment = quick_compiling(tmp_path) | {"NUMBA_DEBUG_CACHE": "1"}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
        ).stdout
        for _ in range(2)
    )
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
