import json

from click.testing import CliRunner

from pvdask.cli.main import commands
from tests.readers.reading import write
from tests.support import run_module


def output_of(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_ingest_inspect_and_verify(tmp_path):
    source, store = write(tmp_path / "t.csv", "id;x;kind\na;-200;red\nb;1,5;\x1b[2J\n"), tmp_path / "store"
    ingest = ("ingest", source, store, "--id", "id", "--missing", "-200", "--layout", "sparse")
    assert "2 rows, 2 columns, 3 values and 1 missing" in output_of(*ingest)
    assert "already holds" in output_of(*ingest)
    shown = output_of("inspect", store)
    assert "sparse" in shown
    assert "'red'" in shown
    assert "\x1b" not in shown
    facts = json.loads(output_of("inspect", store, "--json"))
    assert [(column["name"], column["entries"]) for column in facts["columns"]] == [("x", 1), ("kind", 2)]
    assert "intact" in output_of("verify", store)

    (store / "blocks/0/value/c/0").unlink()
    result = run_module("pvdask", "verify", store)
    assert result.returncode == 2
    assert result.stderr.splitlines() == [result.stderr.strip()]
    assert "blocks/0/value/c/0 is lost" in result.stderr


def test_a_batch_is_appended_and_the_most_rated_are_listed(tmp_path):
    output_of("ingest", write(tmp_path / "a.txt", "7:\n1,5,2005-01-01\n"), tmp_path / "store")
    batch = write(tmp_path / "b.txt", "1 8 4\n2 8 3\n")
    assert "3 ratings by 2 users of 2 items" in output_of(
        "ingest", batch, tmp_path / "store", "--ingest", "append"
    )
    lines = output_of("inspect", tmp_path / "store").splitlines()
    assert [line.split() for line in lines[-2:]] == [["8", "2"], ["7", "1"]]
