import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from pvdask.datasets import downloads
from pvdask.datasets.catalog import locate
from pvdask.datasets.catalog_file import built_in_catalog, read_catalog
from pvdask.exceptions import InputError, RunError
from pvdask.io.location import Location
from pvdask.io.store.options import ReadOptions

CONTENT = b"a,b\n1,2\n"
CHECKSUM = "sha256:" + hashlib.sha256(CONTENT).hexdigest()


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/gone.csv":
            return self.send_error(404)
        broken = self.path == "/cut.csv" or (self.path == "/flaky.csv" and len(self.server.requests) == 1)
        self.send_response(200)
        self.send_header("Content-Length", len(CONTENT))
        self.end_headers()
        return self.wfile.write(CONTENT[:3] if broken else CONTENT)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PVDASK_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("PVDASK_CATALOG", raising=False)
    monkeypatch.setattr(downloads, "_RETRIES", 0)
    return tmp_path / "data"


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def write_catalog(server, *names, key="mine", file=None, **fields):
    address = f"http://127.0.0.1:{server.server_port}"
    files = [
        {"name": name, "url": f"{address}/{name}", "checksum": CHECKSUM} | (file or {}) for name in names
    ]
    entry = {"description": "Two numbers", "terms": "Free.", "credit": "Us", "files": files} | fields
    Path("catalog.yaml").write_text(yaml.safe_dump({"format_version": 1, "sets": {key: entry}}))
    return "catalog.yaml"


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_set_is_downloaded_once(server, data, capfd):
    catalog = write_catalog(server, "t.csv", reading={"missing": [-200], "header": 0})
    first, second = locate("mine", catalog), locate("mine", catalog)
    assert first == second
    assert first.location.read() == CONTENT
    assert (first.reading, first.credit) == ({"missing": ("-200",), "header": 0}, "Us")
    assert server.requests == ["/t.csv"]
    assert files_in(data) == ["mine/t.csv"]
    assert capfd.readouterr().err == ""


def test_several_files_make_a_folder_and_only_absent_ones_are_fetched(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PVDASK_CATALOG", write_catalog(server, "a.csv", "b.csv"))
    Location.of("elsewhere/a.csv").write(CONTENT)
    folder = locate("mine", data_dir="elsewhere").location.path
    assert (folder, files_in(folder)) == (tmp_path / "elsewhere/mine", ["a.csv", "b.csv"])
    assert server.requests == ["/b.csv"]


def test_a_broken_download_is_retried(server, monkeypatch):
    monkeypatch.setattr(downloads, "_RETRIES", 1)
    assert locate("mine", write_catalog(server, "flaky.csv")).location.read() == CONTENT
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("name", "file", "error", "message"),
    [
        ("gone.csv", {}, RunError, "answered 404"),
        ("cut.csv", {}, RunError, "connection failed"),
        ("t.csv", {"checksum": "md5:" + "0" * 32}, InputError, "checksum"),
    ],
)
def test_a_failed_download_leaves_nothing(server, data, name, file, error, message):
    with pytest.raises(error, match=message):
        locate("mine", write_catalog(server, name, file=file))
    assert list(data.iterdir()) == []


def test_a_different_file_of_the_users_is_named_and_left_alone(server, data):
    Location.of(data / "mine/t.csv").write(b"edited")
    with pytest.raises(InputError, match=r"mine/t\.csv has the checksum"):
        locate("mine", write_catalog(server, "t.csv"))
    assert (data / "mine/t.csv").read_bytes() == b"edited"
    assert server.requests == []


def test_a_path_wins_over_a_name_and_the_users_catalog_over_the_built_in(server, tmp_path):
    catalog = write_catalog(server, "t.csv", key="netflix")
    assert locate("netflix", catalog).credit == "Us"
    (tmp_path / "netflix").mkdir()
    found = locate("netflix", catalog)
    assert (found.location.path, found.credit) == (tmp_path / "netflix", None)


def test_netflix_is_supplied_by_the_user(data):
    with pytest.raises(InputError, match=r"data/netflix.*nf_prize_dataset.*combined_data_1"):
        locate("netflix")
    Location.of(data / "netflix/combined_data_1.txt").write(b"1:\n")
    found = locate("netflix")
    assert found.location.path == data / "netflix"
    assert "Netflix" in found.credit


def test_an_unknown_source_names_the_path_and_close_names(tmp_path):
    with pytest.raises(InputError, match=re.escape(str(tmp_path / "movielens1m")) + ".*'movielens-1m'"):
        locate("movielens1m")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": "../mine"}, "pattern"),
        ({"file": {"name": "../../t.csv"}}, r"files\.0\.name"),
        ({"file": {"name": ".."}}, r"files\.0\.name"),
        ({"file": {"url": "t.csv"}}, r"files\.0\.url"),
        ({"file": {"url": None}}, "supply"),
        ({"file": {"checksum": "abc"}}, "checksum"),
        ({"reading": {"mising": ["9"]}}, "'mising' is not among"),
        ({"reading": {"missing": "99"}}, "missing: .* list"),
        ({"licence": "Free"}, "licence"),
    ],
)
def test_a_wrong_entry_is_named_before_anything_is_fetched(server, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        locate("mine", write_catalog(server, "t.csv", **change))
    assert (server.requests, files_in(tmp_path)) == ([], ["catalog.yaml"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sets: !!python/object/apply:os.mkdir [made]", "not plain YAML"),
        ("sets: [", "not plain YAML"),
        ("", "must have the keys"),
        ("format_version: 2\nsets: 3", "format version 2"),
    ],
)
def test_a_wrong_catalog_file_is_one_error_and_runs_no_code(tmp_path, text, message):
    (tmp_path / "catalog.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        locate("mine", "catalog.yaml")
    assert not (tmp_path / "made").exists()


def test_the_docs_list_every_set_and_give_a_valid_example(tmp_path):
    page = (Path(__file__).parents[2] / "docs/catalog.md").read_text()
    assert all(f"`{name}`" in page for name in read_catalog(built_in_catalog()))
    (tmp_path / "example.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    assert ReadOptions(**read_catalog(Location.of("example.yaml"))["sensors"].reading).missing == ("-200",)


def test_the_checksums_are_those_of_the_real_files(real_data):
    files = [file for entry in read_catalog(built_in_catalog()).values() for file in entry.files]
    pairs = [(file, path) for file in files for path in real_data.glob(f"*/{file.name}")]
    assert len(pairs) >= 11
    for file, path in pairs:
        assert file.checksum == "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()
