# ruff: noqa: F811
"""What a scheduler sees of a run: its status, its log, its metrics and what it publishes."""

import http.server
import json
import re
import subprocess
import sys
import threading

import pytest
import yaml

from pvdask.cli.exits import run_command
from pvdask.cli.main import commands
from pvdask.exceptions import InputError, PvdaskWarning
from pvdask.io import serialization
from pvdask.io.location import Location
from pvdask.workflow import publishing
from pvdask.workflow.monitoring import monitored
from pvdask.workflow.output import claim_output
from pvdask.workflow.registry import Registry
from pvdask.workflow.settings import RunSettings
from tests.rigs.commands import invoke, patients
from tests.rigs.minio import bucket, minio, place  # noqa: F401
from tests.rigs.programs import ROOT, free_port, program

FRAME = patients(400).drop(columns="outcome")


@pytest.fixture(scope="module")
def night(shared_cluster, tmp_path_factory):
    """A registry with one version, and the file of its flags."""
    folder = tmp_path_factory.mktemp("night")
    FRAME.to_csv(folder / "data.csv", index=False)
    flags = {
        "target": ["level"],
        "id": "id",
        "model": "karma-ridge",
        "kernel": "paper",
        "degree": 2,
        "alpha": 1,
        "effort": 0.01,
        "registry": f"{folder}/registry",
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(flags | {"metrics-file": f"{folder}/run.prom"}))
    invoke(shared_cluster, "fit", folder / "data.csv", "--config", folder / "run.yaml")
    return folder


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    ("flags", "status", "level", "message"),
    [
        ([], 0, "warning", "data was rejected"),
        (["--strict"], 3, "warning", "data was rejected"),
        (["--strict", "--target=typo"], 2, "error", "no column 'typo'"),
    ],
)
def test_statuses_and_json_lines(night, monkeypatch, capsys, flags, status, level, message):
    FRAME[:30].to_csv(night / "cut.csv", index=False)
    words = ["fit", f"{night}/cut.csv", f"--config={night}/run.yaml", "--log-format=json", *flags]
    monkeypatch.setattr(sys, "argv", ["pvdask", *words])
    for name in ("signal.signal", "warnings.formatwarning"):  # These must not outlast the test.
        monkeypatch.setattr(name, lambda *_: None)
    with pytest.raises(SystemExit) as ended:
        run_command(commands)
    assert ended.value.code == status
    said, [complaint] = (list(map(json.loads, text.splitlines())) for text in capsys.readouterr())
    assert said[-1]["outcome"] == ("failed" if status == 2 else "data_rejected")
    assert complaint["level"] == level
    assert message in complaint["message"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("targt: a", "Close names: 'target'"),
        ("- a", "no mapping"),
        ("a: [", "cannot be read"),
        ("id: [a, b]", "more"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        commands.main(["fit", "data.csv", f"--config={tmp_path}/run.yaml"], standalone_mode=False)


def test_publishing_never_replaces_the_registry(tmp_path):
    (tmp_path / "data.csv").touch()
    words = ["fit", f"{tmp_path}/data.csv", "--target=a", f"--registry={tmp_path}/all/registry"]
    with pytest.raises(InputError, match="would replace"):
        commands.main([*words, f"--publish={tmp_path}/all"], standalone_mode=False)


def test_metrics_reach_a_gateway_and_one_that_is_away_only_warns():
    received = {}

    class Gateway(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            received[self.path] = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.send_response(200)
            self.end_headers()

    def fail(port):
        with (
            pytest.raises(ZeroDivisionError),
            monitored(RunSettings("a", "", metrics_gateway=f"127.0.0.1:{port}")),
        ):
            raise ZeroDivisionError

    with http.server.HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        fail(server.server_port)
    [(path, text)] = received.items()
    assert path.startswith("/metrics/job/pvdask/registry")
    assert 'pvdask_last_run_outcome{outcome="failed",registry="runs/a"} 1.0' in text
    with pytest.warns(PvdaskWarning, match="did not reach"):
        fail(free_port())


def test_promtool_accepts_the_metrics_and_fires_the_rules(night, tmp_path):
    def promtool(*words, **options):
        done = subprocess.run([program("promtool"), *words], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr

    def firing(outcome, alerts):
        """On what a run wrote, as if it had ended at time 0."""
        with monitored(RunSettings("", "", registry=f"{night}/registry", metrics_file=str(file))) as ending:
            ending.outcome = outcome
        promtool("check", "metrics", input=file.read_text())
        lines = re.findall(r"^(pvdask\S+) (\S+)$", file.read_text(), re.MULTILINE)
        series = [
            {"series": name, "values": f"{0 if 'timestamp' in name else value}+0x6000"}
            for name, value in lines
        ]
        asked = [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": time,
                "exp_samples": [{"labels": f'{{alertname="Pvdask{name}"}}', "value": 1} for name in names],
            }
            for time, names in alerts.items()
        ]
        return {"interval": "4m", "input_series": series, "promql_expr_test": asked}

    file, rules = tmp_path / "run.prom", str(ROOT / "deploy/alerts.yaml")
    tests = [
        firing("promoted", {"2h": [], "2d": ["NotRunning"], "15d": ["NotRunning", "ModelStale"]}),
        firing("data_rejected", {"2h": ["DataRejected"]}),
        firing("model_rejected", {"2h": ["ModelRejected"]}),
        firing("failed", {"20m": [], "2h": ["RunFailed"]}),
    ]
    (tmp_path / "tests.yaml").write_text(
        json.dumps({"rule_files": [rules], "evaluation_interval": "4m", "tests": tests})
    )
    promtool("check", "rules", rules)
    promtool("test", "rules", tmp_path / "tests.yaml")


def test_readers_of_what_is_published_never_see_half_a_version(night, place, monkeypatch):
    first = Registry(Location.of(night / "registry")).current()
    second = type(first)("v0002", first.location)
    latest = place / "latest"

    def shown():
        pointer = json.loads((latest / "current.json").read())
        folder = Location.of(f"{latest}/{pointer['folder']}")
        assert serialization.load(folder / "model").targets == serialization.load(latest / "model").targets
        return pointer["version"]

    (latest / "notes.txt").write(b"mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        publishing.Publication(str(latest))
    (latest / "notes.txt").remove()
    claim_output(latest, False)
    publishing.Publication(str(latest)).show(first)
    with monkeypatch.context() as patch:
        patch.setattr("pvdask.workflow.output.copy_files", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            publishing.Publication(str(latest)).show(second)
    assert shown() == "v0001"
    publishing.Publication(str(latest)).show(second)
    assert shown() == "v0002"
    assert not any("v0001" in file.name for file in place.files())
