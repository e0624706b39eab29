"""`pvdask serve`, on simulated data. One server takes each kind of model as its registry's next version."""

# ruff: noqa: F811
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from http.client import HTTPConnection, HTTPResponse

import numpy as np
import pandas as pd
import pytest
from fastapi.openapi.models import OpenAPI
from playwright.sync_api import expect

import pvdask
from pvdask.cli.main import commands
from pvdask.io.location import Location
from pvdask.workflow.registry import Registry
from tests.rigs.browser import browser_page
from tests.rigs.minio import bucket, minio  # noqa: F401
from tests.rigs.programs import ROOT, program, wait_for
from tests.rigs.serving import promote, serving, wait_until_served
from tests.rigs.tastes import customers, orders

pytestmark = pytest.mark.filterwarnings("ignore::pvdask.PvdaskWarning")

MANUAL = (ROOT / "docs/serving.md").read_text()
QUICK = "--model=sgd", "--effort=0.1", "--quiet"
MARKUP = '<img src=x onerror="throw 1">'
CASE = {"age": 71, "ward": "east"}


def run(*words):
    commands.main(list(map(str, words)), standalone_mode=False)


def typed(start):
    """The manual's commands that start so."""
    return re.findall(rf"^{start}.*", MANUAL, re.MULTILINE)


def shell(command, home, client):
    assert program(command.split()[0])
    command = command.replace("localhost:8000", client.base_url.netloc.decode())
    return subprocess.check_output(command, shell=True, cwd=home, env=os.environ | {"no_proxy": "*"})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("serving")):
        exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], {})
        run(*shlex.split(typed("pvdask fit")[0])[1:], *QUICK)
    return folder


@pytest.fixture(scope="module")
def lasting_server(home):
    with serving(home, *shlex.split(typed("pvdask serve")[0])[2:]) as client:
        yield client


@pytest.fixture
def registry(home):
    return Registry(Location.of(home / "registry"))


@pytest.fixture
def server(lasting_server, registry):
    """With the manual's model."""
    wait_until_served(lasting_server, registry.rollback("v0001"))
    return lasting_server


@pytest.fixture
def serve(lasting_server, registry):
    def switch(model):
        wait_until_served(lasting_server, promote(registry, Location.of(model)))
        return lasting_server

    return switch


@pytest.fixture(scope="module")
def varied(home):
    """A run of a class and a number, with dates, booleans, a code for missing, and markup for names."""
    frame = pd.read_csv(home / "clinic.csv")
    frame["ward"] = frame.ward.replace("west", MARKUP)
    frame["long"] = np.where(frame.stay > 10, MARKUP, "no")
    frame[MARKUP] = frame.patient % 3 == 0
    frame["seen"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.patient % 300, "D")
    frame["stay"] += frame[MARKUP] + (frame.patient % 300) / 100
    frame.fillna({"glucose": -1}).to_csv(home / "varied.csv", index=False)
    flags = "--target=long", "--target=stay", "--id=patient", "--missing=-1", "--out", home / "varied"
    run("fit", home / "varied.csv", *flags, *QUICK)
    return home / "varied/model"


def answer(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def records(frame):
    return json.loads(frame.to_json(orient="records"))


def assert_as_batch(lines, command, model, frame, folder, *flags):
    frame.to_csv(folder / "rows.csv", index=False)
    run(
        command, model, folder / "rows.csv", "--out", folder / "out.parquet", "--overwrite", "--quiet", *flags
    )
    assert_same(lines, records(pd.read_parquet(folder / "out.parquet")))


def assert_same(lines, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(lines), pd.DataFrame(expected), rtol=1e-5, atol=1e-6)


def together(client, bodies):
    """Each on its own connection, sent while the server is paused so that it finds them all waiting."""
    connections = [HTTPConnection(client.base_url.netloc.decode(), timeout=400) for _ in bodies]
    for connection in connections:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
    client.process.send_signal(signal.SIGSTOP)
    try:
        for connection, body in zip(connections, bodies, strict=True):
            connection.request("POST", "/predict", json.dumps(body))
    finally:
        client.process.send_signal(signal.SIGCONT)
    found = [json.load(connection.getresponse()) for connection in connections]
    for connection in connections:
        connection.close()
    return found


def metric(client, name):
    return float(
        re.search(rf"^pvdask_serve_{re.escape(name)} (\S+)", client.get("/metrics").text, re.MULTILINE)[1]
    )


def test_the_manuals_requests_are_answered(server, home):
    before = metric(server, 'flagged_total{flag="outlying"}')
    predicted, why, asked, mistaken = (json.loads(shell(line, home, server)) for line in typed("curl")[:4])
    shown = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert predicted == shown | {"rows": [pytest.approx(shown["rows"][0], abs=0.6)]}
    assert predicted["rows"][0]["prediction"] == pytest.approx(
        pvdask.load_model(home / "registry").predict(CASE)[0, 0]
    )
    assert {line["column"] for line in why["rows"]} == set(CASE)
    assert {line["column"]: line["cost"] for line in asked["rows"]}["creatinine"] == 5
    assert mistaken["rows"][0]["outlying"]
    assert "'creatinine'" in mistaken["warnings"][0]
    assert metric(server, 'flagged_total{flag="outlying"}') == before + 1


def test_the_schema_has_the_models_columns(server):
    schema = server.get("/openapi.json").json()
    assert list(OpenAPI.model_validate(schema).paths) == ["/predict", "/explain", "/ask"]
    columns = schema["components"]["schemas"]["Row"]["properties"]
    assert (columns["age"]["type"], sorted(columns["ward"]["examples"])) == (
        ["number", "null"],
        ["east", "west"],
    )
    lines = schema["paths"]["/predict"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    assert list(lines["properties"]["rows"]["items"]["properties"]) == list(
        answer(server, "/predict", rows=[{}])["rows"][0]
    )


@pytest.mark.parametrize(
    ("route", "body", "place"),
    [
        ("/predict", {"rows": [CASE, {"agee": 71}]}, ["rows", 1, "agee"]),
        ("/predict", {"rows": [{"age": "seventy-one"}]}, ["rows", 0, "age"]),
        ("/predict", {"rows": [{"age": float("inf")}]}, ["rows", 0, "age"]),
        ("/predict", {"rows": [{"ward": {"name": "east"}}]}, ["rows", 0, "ward"]),
        ("/predict", {"rows": [71]}, ["rows", 0]),
        ("/predict", {"rows": []}, ["rows"]),
        ("/predict", {"rows": [{}] * 10_001}, ["rows"]),
        ("/predict", {"rows": [CASE], "coverage": 0.5}, ["coverage"]),
        ("/predict", {"rows": [CASE], "events": []}, ["events"]),
        ("/explain", {"rows": [{}] * 101}, ["rows"]),
        ("/explain", {"rows": [dict.fromkeys(map(str, range(2001)), 1)]}, ["rows"]),
        ("/explain", {"rows": [CASE], "effort": 1e9}, ["effort"]),
        ("/explain", {"rows": [CASE], "label": "seventy-one"}, ["label"]),
        ("/explain", {"rows": [CASE], "target": "seventy-one"}, ["target"]),
        ("/ask", {"rows": [CASE], "costs": {"age": 0}}, ["costs", "age"]),
        ("/ask", {"rows": [CASE], "costs": {"agee": 1}}, ["costs"]),
    ],
)
def test_a_bad_field_is_named(server, route, body, place):
    response = server.post(route, content=json.dumps(body))
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", *place])


def test_other_bad_requests_are_refused_and_leave_no_values_behind(server):
    large = b" " * (4 * 2**20 + 1)
    assert server.post("/predict", content=large).status_code == 413
    assert server.post("/predict", content=iter([large])).status_code == 413
    assert server.post("/predict", content=b'{"rows": [{"ward": "seventy-one\xff').status_code == 422
    assert server.post("/recommend", json={}).status_code == 404
    assert server.get("/seventy-one?age=seventy-one").status_code == 404
    for host, status in {
        "evil.example": 421,
        "localhost.evil.example": 421,
        "[::1]:1": 200,
        "localhost": 200,
    }.items():
        assert server.get("/openapi.json", headers={"Host": host}).status_code == status
    assert answer(server, "/predict", rows=[{"ward": "seventy-one"}])["rows"][0]["unknown_category"]
    assert metric(server, 'request_seconds_count{route="/predict",status="413"}') == 2
    assert "seventy-one" not in server.log.read_text() + server.get("/metrics").text


def test_no_request_fails_across_promotions_a_broken_version_and_a_rollback(server, registry, home):
    frame, stop = pd.read_csv(home / "clinic.csv"), threading.Event()
    for shift in (100, 200):
        pvdask.AveragedSGDRegressor().fit(frame[list(CASE)], frame.stay + shift).save(home / f"plus-{shift}")

    def keep_asking():
        seen = []
        while not stop.wait(0.01):
            found = answer(server, "/predict", rows=[CASE])
            seen.append((found["version"], round(found["rows"][0]["prediction"], -2)))
        return seen

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            wait_until_served(server, first := promote(registry, Location.of(home / "plus-100")))
            wait_until_served(server, second := promote(registry, Location.of(home / "plus-200")))
            next((home / "plus-200").rglob("*.np*")).write_bytes(b"damaged")
            broken = promote(registry, Location.of(home / "plus-200"))
            wait_for(
                lambda: f"Could not load {broken}, so {second} is still" in server.log.read_text(), "the log"
            )
            assert answer(server, "/predict", rows=[CASE])["version"] == second
            wait_until_served(server, registry.rollback(first))
        finally:
            stop.set()
    assert {pair for client in clients for pair in client.result()} == {
        ("v0001", 0),
        (first, 100),
        (second, 200),
    }
    assert (metric(server, "failed_loads_total"), metric(server, f'version{{version="{first}"}}')) == (1, 1)


def test_answers_equal_the_batchs_whoever_shares_the_call(serve, varied, home, tmp_path):
    server, frame = serve(varied), pd.read_csv(home / "varied.csv")[:80].astype(object)
    frame.loc[1, "creatinine"], frame.loc[2, "ward"], frame.loc[3, "age":] = 106, "roof", None
    frame.loc[4:, "age"] = None
    lines = answer(server, "/predict", rows=records(frame))["rows"]
    assert_as_batch(lines, "predict", varied, frame, tmp_path)
    assert [
        line[flag]
        for line, flag in zip(
            lines[1:], ["outlying", "unknown_category", "fallback", "shifted"], strict=False
        )
    ] == [True] * 4
    few = frame[:5]
    for route, options, flags in [("explain", {}, []), ("ask", {"costs": {"age": 3}}, ["--cost=age=3"])]:
        lines = answer(server, f"/{route}", rows=records(few), **options)["rows"]
        assert_as_batch(lines, route, varied, few, tmp_path, *flags)

    # In one batch, these would show that the ages are gone. The model itself refuses the last.
    rows = [*records(frame[:30]), {MARKUP: "perhaps"}]
    *shared, refused = together(server, [{"rows": [row]} for row in rows])
    assert "perhaps" in refused["detail"][0]["msg"]
    for found, row in zip(shared, rows, strict=False):
        assert_same(found["rows"], answer(server, "/predict", rows=[row])["rows"])
    for place in (1, 2, 4):
        assert_as_batch(shared[place]["rows"], "predict", varied, frame[place : place + 1], tmp_path)


def test_a_history_and_events_are_a_requests_own(serve, tmp_path):
    rng = np.random.default_rng(0)
    level, hours = rng.normal(size=(2, 80)).repeat(5, axis=1), np.tile(np.arange(5), 80)
    frame = pd.DataFrame(
        {"bed": np.arange(80).repeat(5), "hour": hours, "pulse": level[0] + rng.normal(size=400)}
    )
    labs = pd.DataFrame({"bed": frame.bed, "test": "lactate", "value": level[1], "at": hours - 0.5})
    frame.assign(risk=level.sum(axis=0)).to_csv(tmp_path / "hours.csv", index=False)
    labs.to_csv(tmp_path / "labs.csv", index=False)
    events = "--events", tmp_path / "labs.csv"
    flags = "--target=risk", "--group=bed", "--history=hour", "--out", tmp_path / "run"
    run("fit", tmp_path / "hours.csv", *flags, *events, *QUICK)
    server = serve(tmp_path / "run/model")
    lines = answer(server, "/predict", rows=records(frame[:10]), events=records(labs[:10]))["rows"]
    assert_as_batch(lines, "predict", tmp_path / "run", frame[:10], tmp_path, *events)
    bodies = [{"rows": [row]} for row in records(frame[:5])]
    assert together(server, bodies) == [answer(server, "/predict", **body) for body in bodies]
    refused = server.post("/predict", json=bodies[0] | {"events": [{"value": "high"}]})
    assert refused.json()["detail"][0]["loc"] == ["body", "events", 0, "value"]


def test_lists_are_for_a_known_user_or_for_events(serve, registry, tmp_path):
    rng = np.random.default_rng(0)
    users = np.arange(80).repeat(6)
    items = 10 * (users % 2) + rng.random((80, 10)).argsort()[:, :6].ravel()
    plays = pd.DataFrame(
        {"user": users, "item": [f"song {item}" for item in items], "time": 1.7e9 + 1e5 * np.arange(480)}
    )
    (model := pvdask.Recommender(effort=0.1).fit(plays)).save(tmp_path / "saved")
    server = serve(tmp_path / "saved")
    assert_same(answer(server, "/recommend", user=3, top=4)["rows"], records(model.recommend(user=3, top=4)))
    found = answer(server, "/recommend", events=[{"item": "song 2"}, {"item": "unheard"}], exclude=["song 4"])
    assert_same(found["rows"], records(model.recommend(["song 2"], exclude=["song 4"])))
    assert "'unheard'" in found["warnings"][0]
    assert answer(server, "/recommend", user="nobody")["rows"][0]["fallback"]
    assert server.post("/predict", json={"rows": [{}]}).status_code == 404

    # A run's model holds no users, but its store does.
    plays.astype({"time": int}).to_csv(tmp_path / "plays.csv", index=False)
    run(
        "fit",
        tmp_path / "plays.csv",
        "--target=all",
        "--top=4",
        "--effort=0.1",
        "--quiet",
        "--out",
        tmp_path / "run",
    )
    registry.use_store(Location.of(tmp_path / "run/store"))
    written = pd.read_parquet(tmp_path / "run/recommendations.parquet")
    lines = answer(serve(tmp_path / "run/model"), "/recommend", user=3, top=4)["rows"]
    assert_same(lines, records(written[written.row == "3"]))
    assert "unheard" not in server.log.read_text()


def test_a_shops_registry_serves_its_customers_and_new_ones(serve, registry, tmp_path):
    lines, place = orders().merge(customers()), tmp_path / "shop"
    lines.to_csv(tmp_path / "orders.csv", index=False)
    run("fit", tmp_path / "orders.csv", "--target=all", "--effort=0.1", "--quiet", "--registry", place)
    (model := pvdask.load_model(place)).save(tmp_path / "saved")
    registry.use_store(Location.of(place / "store"))
    server = serve(tmp_path / "saved")
    event = {"item": "P1", "time": "2024-06-03 10:00"}
    found = answer(server, "/recommend", user="c1", events=[event], top=80)["rows"]
    assert_same(found, records(model.recommend(pd.DataFrame([event]), 80, user="c1")))
    assert sum(line["because"].startswith("bought") for line in found if line["because"]) > 5
    newcomer = answer(server, "/recommend", user="new", attributes={"segment": "family"})
    assert {int(line["target"][1:]) % 4 for line in newcomer["rows"]} == {2}
    refused = server.post("/recommend", json={"attributes": {"sgement": "family"}})
    assert (refused.status_code, "'sgement'" in refused.text) == (422, True)


def test_the_page_shows_a_case_and_keeps_markup_as_text(serve, varied):
    server = serve(varied)
    with browser_page(360, 740) as page:
        assert "default-src 'none'" in page.goto(str(server.base_url)).headers["content-security-policy"]
        expect.set_options(timeout=60_000)
        page.get_by_label("ward").fill(MARKUP)
        page.get_by_label(MARKUP).select_option("yes")
        page.get_by_label("age").fill("71")
        body = {"rows": [{"ward": MARKUP, MARKUP: True, "age": 71}]}
        long, stay = answer(server, "/predict", **body)["rows"]
        expect(page.locator("#result")).to_contain_text(f"“{MARKUP}” {long[f'probability_{MARKUP}']:.1%}")
        page.get_by_label("Target").select_option("stay")
        expect(page.locator("#result")).to_contain_text(
            f"90% interval: {stay['lower']:.1f} to {stay['upper']:.1f}"
        )
        expect(page.locator("#reasons")).to_contain_text(f"ward{MARKUP}")
        best = answer(server, "/ask", target="stay", **body)["rows"][0]["column"]
        expect(page.locator("#questions button").first).to_have_text(best)
        page.get_by_label("creatinine").fill("106")
        expect(page.locator("#result")).to_contain_text(
            "far outside the training range, in column 'creatinine'"
        )
        page.get_by_label("seen").fill("soon")
        expect(page.locator("#fields")).to_contain_text("'seen' must be a date")
        assert page.evaluate("[document.documentElement.scrollWidth, document.images.length]") == [360, 0]
        assert page.errors == []
        assert all(address.startswith(str(server.base_url)) for address in page.requests)


def test_another_address_needs_a_token_and_a_port_must_be_free(home, lasting_server, tmp_path):
    with pytest.raises(pvdask.InputError, match="--token-file"):
        run("serve", home / "registry", "--host=0.0.0.0")
    (tmp_path / "token").write_text("\n")
    with pytest.raises(pvdask.InputError, match="one word"):
        run("serve", home / "registry", "--token-file", tmp_path / "token")
    with pytest.raises(pvdask.RunError, match="already in use"):
        run("serve", home / "registry", "--port", lasting_server.base_url.port)


def test_a_bucket_is_served_behind_a_token_until_sigterm(home, bucket, lasting_server, tmp_path):
    model, registry = home / "registry/versions/v0001/model", Registry(bucket / "registry")
    promote(registry, Location.of(model))
    shell(typed("openssl")[0], tmp_path, lasting_server)
    token = (tmp_path / "token").read_text().strip()
    # The manual's command, but on loopback.
    flags = shlex.split(typed("pvdask serve")[1].replace("0.0.0.0", "127.0.0.1"))[3:]
    with serving(tmp_path, registry.location, *flags, "--without=creatinine") as server:
        for headers in ({}, {"Authorization": f"Bearer {token[:-1]}"}):
            assert server.post("/predict", json={"rows": [CASE]}, headers=headers).status_code == 401
        assert [server.get(path).status_code for path in ("/metrics", "/openapi.json", "/healthz")] == [
            401,
            401,
            200,
        ]
        lines = json.loads(shell(typed("curl")[4], tmp_path, server))["rows"]
        case = pd.DataFrame({"age": [71], "glucose": None, "ward": None})
        assert_as_batch(lines, "predict", model, case, tmp_path, "--without=creatinine")
        with browser_page() as page:
            page.goto(str(server.base_url))
            page.get_by_label("token").fill(token)
            page.get_by_role("button", name="Open").click()
            page.get_by_label("age").fill("71")
            page.get_by_text(f"{lines[0]['prediction']:.1f}", exact=True).wait_for()
            assert page.get_by_label("creatinine").count() == 0

        registry.erase([])
        wait_for(lambda: server.get("/readyz").status_code == 503, "the erasure")
        wait_until_served(server, promote(registry, Location.of(model)))

        body = json.dumps({"rows": [CASE]}).encode()
        head = f"POST /explain HTTP/1.1\r\nHost: any\r\nAuthorization: Bearer {token}"
        address = server.base_url.host, server.base_url.port
        with socket.create_connection(address, timeout=60) as connection:
            connection.sendall(
                f"{head}\r\nContent-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n".encode()
            )
            assert b" 100 " in connection.recv(1000)
            server.process.terminate()
            wait_for(lambda: is_closed(address), "the port to close")
            connection.sendall(body)
            (response := HTTPResponse(connection)).begin()
            assert {line["column"] for line in json.load(response)["rows"]} == set(CASE)
        assert server.process.wait(60) == 0
    assert token not in server.log.read_text()


def is_closed(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0
