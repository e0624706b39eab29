"""pvdask as a user installs it, away from this checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from pvdask import InputError
from pvdask.exceptions import import_extra
from tests.rigs.runs import assert_same_predictions

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    words, environment = list(map(str, command)), os.environ | {"NUMBA_CACHE_DIR": str(cwd / "compiled")}
    result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_runs_on_its_own(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"pvdask/data_catalog.yaml", "pvdask/py.typed", "pipelines/netflix.py"} <= set(names)
    assert not [name for name in names if name.startswith(("tests", "benchmarks"))]

    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    # The libraries are borrowed by path, which does not bring along this checkout's editable install.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-I", "-c", "import pvdask; print(pvdask.__file__)", cwd=tmp_path).startswith(
        str(packages)
    )

    flags = "--model", "sgd", "--workers", 1
    assert "simulated" in run(python, "-I", "-m", "pipelines.netflix", *flags, "--target", 1, cwd=tmp_path)
    source = "runs/netflix/simulated-data"
    run(tmp_path / "env/bin/pvdask", "fit", source, "--target", 1, *flags, "--out", "fitted", cwd=tmp_path)
    assert_same_predictions(tmp_path / "fitted", tmp_path / "runs/netflix")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(InputError, match=r'pip install "\.\[s3\]"'):
        import_extra("obstore", "s3")
