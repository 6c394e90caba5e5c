import json
import socket
import sqlite3
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.spot_model import DEFECT_BOX, detect_blobs, draw_part, encode_image, make_inspector, run_server, wait_until

from castscan.errors import CastscanError
from castscan.model_card.verdict import VerdictCard
from castscan.server.sockets import bind_socket
from castscan.structures.record import Defect, Record

NORMAL_IMAGE, DEFECTIVE_IMAGE = encode_image(draw_part()), encode_image(draw_part(DEFECT_BOX))
MAX_UPLOAD_BYTES = 100_000
UNCLOSED_FORM = (
    b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n' + NORMAL_IMAGE + b"\r\n--x\r\n"
)


@pytest.fixture(scope="module")
def client():
    with httpx.Client(trust_env=False, timeout=30) as http_client:
        yield http_client


@pytest.fixture(scope="module")
def url():
    with run_server(max_upload_bytes=MAX_UPLOAD_BYTES, stall_timeout_seconds=0.5) as (url, _):
        yield url


def make_blocking_network():
    unblock_event = threading.Event()
    return unblock_event, lambda pixels: unblock_event.wait(30) and detect_blobs(pixels)


def test_body_and_form_uploads_match_python_api_record(client, url):
    expected = json.loads(json.dumps(make_inspector().inspect(DEFECTIVE_IMAGE, name="ä <b>.png", part_id="7")))
    query = {"name": "ä <b>.png", "part_id": "7"}
    curl_headers = {"content-type": "application/x-www-form-urlencoded"}
    assert client.post(f"{url}/inspect", content=DEFECTIVE_IMAGE, params=query, headers=curl_headers).json() == expected
    assert (
        client.post(f"{url}/inspect", content=iter([DEFECTIVE_IMAGE[:9], DEFECTIVE_IMAGE[9:]]), params=query).json()
        == expected
    )
    assert (
        client.post(f"{url}/inspect", files={"any": ("ä <b>.png", DEFECTIVE_IMAGE)}, data={"part_id": "7"}).json()
        == expected
    )
    assert client.post(f"{url}/inspect?min_score=1", content=DEFECTIVE_IMAGE).json()["defects"] == []


@pytest.mark.parametrize(
    ("request_options", "expected_status", "expected_error"),
    [
        ({"content": b""}, 422, "empty"),
        ({"content": b"hello"}, 422, "not a JPEG"),
        ({"content": DEFECTIVE_IMAGE[:2000]}, 422, "cut off"),
        ({"content": bytes(MAX_UPLOAD_BYTES + 1)}, 413, "0.1 MB"),
        ({"content": [bytes(MAX_UPLOAD_BYTES), b"1"]}, 413, "0.1 MB"),
        ({"files": {"file": bytes(MAX_UPLOAD_BYTES + 1)}}, 413, "0.1 MB"),
        ({"files": {"one": NORMAL_IMAGE, "two": DEFECTIVE_IMAGE}}, 400, "Too many files"),
        ({"files": {"file": (None, "part.jpg")}}, 400, "no file"),
        ({"content": NORMAL_IMAGE, "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": NORMAL_IMAGE, "headers": {"content-type": "multipart/form-data; boundary=x"}}, 400, "form"),
        ({"content": NORMAL_IMAGE, "params": {"lot": "7"}}, 400, "unknown field 'lot'"),
        ({"files": {"file": NORMAL_IMAGE}, "data": {"lot": "7"}}, 400, "unknown field 'lot'"),
        ({"files": {"file": NORMAL_IMAGE}, "data": {"part_id": "A"}, "params": {"part_id": "B"}}, 400, "twice"),
        ({"content": NORMAL_IMAGE, "params": {"part_id": "A\nB"}}, 400, "line break"),
        ({"content": UNCLOSED_FORM, "headers": {"content-type": "multipart/form-data; boundary=x"}}, 400, "closing"),
        ({"content": NORMAL_IMAGE, "params": {"min_score": "nan"}}, 400, "min_score"),
        ({"content": NORMAL_IMAGE, "headers": {"host": "other.example"}}, 403, "localhost"),
        ({"content": NORMAL_IMAGE, "headers": {"origin": "https://other.example"}}, 403, "cross-origin"),
    ],
)
def test_invalid_request_returns_4xx_with_cause(client, url, request_options, expected_status, expected_error):
    response = client.post(f"{url}/inspect", **request_options)
    assert (response.status_code, response.json()["verdict"]) == (expected_status, "error")
    assert expected_error in response.json()["error"]
    assert client.get(f"{url}/health").json()["in_flight"] == 0


def test_blocking_client_receives_413_instead_of_connection_reset(url):
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/inspect", bytes(20_000_000))


@pytest.mark.parametrize("should_disconnect", [False, True])
def test_stalled_or_aborted_upload_releases_queue_slot(client, url, should_disconnect):
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30) as connection:
        connection.sendall(b"POST /inspect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\nstart")
        assert should_disconnect or b" 408 " in connection.recv(1000)
    wait_until(lambda: client.get(f"{url}/health").json()["in_flight"] == 0)


def test_overload_returns_503_and_shutdown_completes_in_flight_requests(client, database, read_logged_rows):
    unblock_event, network = make_blocking_network()
    with (
        run_server(make_inspector(network), database, queue_size=1) as (url, server),
        ThreadPoolExecutor(3) as executor,
    ):
        try:
            futures = [
                executor.submit(client.post, f"{url}/inspect", content=encode_image(draw_part(seed=index)))
                for index in range(3)
            ]
            wait_until(lambda: client.get(f"{url}/health").json()["in_flight"] == 3)
            overload_response = client.post(f"{url}/inspect", content=NORMAL_IMAGE)
            server.should_exit = True
            wait_until(lambda: not server.servers[0].is_serving())
        finally:
            unblock_event.set()
    assert (
        overload_response.status_code,
        overload_response.headers["retry-after"],
        overload_response.json()["verdict"],
    ) == (503, "1", "error")
    assert [future.result().json()["verdict"] for future in futures] == ["pass"] * 3
    assert read_logged_rows() == [("pass",)] * 3


def test_concurrent_clients_receive_matching_responses(client, url):
    def send_image(box_left):
        response = client.post(
            f"{url}/inspect",
            content=encode_image(draw_part((box_left, 5, box_left + 9, 20))) if box_left % 10 else b"bad",
        )
        return response.json()["defects"][0]["box"][0] if box_left % 10 else response.status_code

    with ThreadPoolExecutor(16) as executor:
        assert list(executor.map(send_image, range(80))) == [
            box_left if box_left % 10 else 422 for box_left in range(80)
        ]


def test_verdicts_are_stored_and_counted_and_storage_failure_is_error(client, database, read_logged_rows):
    with run_server(database=database) as (url, _):
        for content in (NORMAL_IMAGE, DEFECTIVE_IMAGE, b"bad"):
            client.post(f"{url}/inspect?part_id=A1", content=content)
        assert read_logged_rows("verdict, part_id") == [("pass", "A1"), ("reject", "A1"), ("error", "A1")]
        database.path.unlink()
        failed_response = client.post(f"{url}/inspect", content=NORMAL_IMAGE)
        assert (failed_response.status_code, failed_response.json()["verdict"]) == (500, "error")
        assert client.get(f"{url}/health").status_code == 503
        families = text_string_to_metric_families(client.get(f"{url}/metrics").text)
    counts = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert [counts["castscan_inspections_total", verdict] for verdict in ("pass", "reject", "error")] == [1, 1, 2]
    assert (counts["castscan_defects_total", "hole"], counts["castscan_inspect_seconds_count",]) == (1, 4)


def test_responses_wait_for_commit_and_queued_records_are_batched(client, database, read_logged_rows, monkeypatch):
    commit_event, batches, add_rows = threading.Event(), [], database.add_rows
    monkeypatch.setattr(
        database, "add_rows", lambda rows: (batches.append(rows), commit_event.wait(30), add_rows(rows))
    )
    with run_server(database=database) as (url, _), ThreadPoolExecutor(6) as executor:
        try:
            futures = [
                executor.submit(
                    client.post, f"{url}/inspect?part_id={index}", content=encode_image(draw_part(seed=index))
                )
                for index in range(6)
            ]
            wait_until(lambda: "castscan_inspect_seconds_count 6" in client.get(f"{url}/metrics").text)
            assert not any(future.done() for future in futures)
        finally:
            commit_event.set()
    assert [future.result().json()["part_id"] for future in futures] == list("012345")
    assert len(batches) < len(read_logged_rows()) == 6


@pytest.mark.parametrize("failing_attribute", ["network", "add_rows"])
def test_unexpected_exception_returns_500_and_server_recovers(client, database, monkeypatch, failing_attribute):
    inspector, close_headers = make_inspector(), {"connection": "close"}
    with run_server(inspector, database) as (url, _):
        monkeypatch.setattr(
            inspector if failing_attribute == "network" else database, failing_attribute, lambda *_, **__: 1 / 0
        )
        failed_response = client.post(f"{url}/inspect", content=NORMAL_IMAGE, headers=close_headers)
        assert (failed_response.status_code, failed_response.json()["verdict"]) == (500, "error")
        monkeypatch.undo()
        assert client.post(f"{url}/inspect", content=NORMAL_IMAGE).json()["verdict"] == "pass"


def test_openapi_schema_describes_options_and_record(client, url):
    api = client.get(f"{url}/openapi.json").json()
    for record_type in (Record, Defect):
        assert list(api["components"]["schemas"][record_type.__name__]["properties"]) == list(
            record_type.__annotations__
        )
    operation = api["paths"]["/inspect"]["post"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["min_score", "name", "part_id"]
    assert operation["responses"]["200"]["content"]["application/json"]["schema"]["$ref"].endswith("/Record")


def test_benchmark_is_neither_stored_nor_counted(client, database, read_logged_rows):
    with run_server(database=database) as (url, _):
        assert client.post(f"{url}/bench", content=NORMAL_IMAGE).status_code == 200
        metrics = client.get(f"{url}/metrics").text
    assert 'castscan_inspections_total{verdict="pass"} 0' in metrics
    assert "castscan_inspect_seconds_count 0" in metrics
    assert read_logged_rows() == []


def test_health_reports_escape_bound(client):
    inspector = make_inspector(verdict=VerdictCard(escape_bound=0.19, statement="At most 19% escape."))
    with run_server(inspector) as (url, _):
        health = client.get(f"{url}/health").json()
    assert (health["escape_bound"], health["statement"], health["model"]) == (
        0.19,
        "At most 19% escape.",
        inspector.model_id,
    )


def test_data_routes_require_token(client):
    with run_server(token="secret") as (url, _):
        for method, path in (("POST", "inspect"), ("POST", "bench"), ("GET", "health"), ("GET", "metrics")):
            header_variants = ({}, {"authorization": "Bearer sécret".encode()}, {"authorization": "Bearer secret"})
            responses = [
                client.request(method, f"{url}/{path}", content=NORMAL_IMAGE, headers=headers)
                for headers in header_variants
            ]
            assert [response.status_code for response in responses] == [401, 401, 200]


@pytest.mark.parametrize("token", [None, ""])
def test_non_loopback_address_requires_token(token):
    with pytest.raises(CastscanError, match="needs a token"):
        bind_socket("0.0.0.0", 0, token)


def test_port_in_use_error_names_option(url):
    with pytest.raises(CastscanError, match="--port"):
        bind_socket("127.0.0.1", httpx.URL(url).port, None)


@pytest.mark.parametrize("has_database", [True, False])
def test_same_pixels_with_different_part_id_return_409(client, database, has_database):
    same_pixels_bmp = encode_image(draw_part(), "BMP")
    requests = [
        (NORMAL_IMAGE, "", 200),
        (NORMAL_IMAGE, "A", 200),
        (NORMAL_IMAGE, "A", 200),
        (NORMAL_IMAGE, "B", 409),
        (same_pixels_bmp, "C", 409),
    ]
    requests += [(same_pixels_bmp, "A", 200), (DEFECTIVE_IMAGE, "B", 200)]
    with run_server(database=database if has_database else None) as (url, _):
        for content, part_id, expected_status in requests:
            response = client.post(f"{url}/inspect", content=content, params={"part_id": part_id})
            assert (response.status_code, "frozen" in response.json().get("error", "")) == (
                expected_status,
                expected_status == 409,
            )
    with run_server(database=database) as (url, _):
        assert client.post(f"{url}/inspect?part_id=D", content=NORMAL_IMAGE).status_code == (
            409 if has_database else 200
        )


def test_latest_row_of_part_matches_latest_response_with_all_defects(client, database, read_logged_rows):
    with run_server(database=database) as (url, _):
        for content in (DEFECTIVE_IMAGE, NORMAL_IMAGE, DEFECTIVE_IMAGE, DEFECTIVE_IMAGE):
            assert client.post(f"{url}/inspect?part_id=A&min_score=1", content=content).json()["defects"] == []
    defect_count_query = "(SELECT count(*) FROM defects WHERE inspection = inspections.id)"
    assert read_logged_rows(f"verdict, {defect_count_query}, path") == [
        ("reject", 1, None),
        ("pass", 0, None),
        ("reject", 1, None),
    ]


def test_part_ids_are_decoded_and_stripped(client, database, read_logged_rows):
    queries = {"Geh%E4use": "Gehäuse", "Geh%F6use": "Gehöuse", "%E9%93%B8": "铸", "A1%0D%0A": "A1", "A2%00%00": "A2"}
    with run_server(database=database) as (url, _):
        for seed, (query, expected) in enumerate(queries.items()):
            assert (
                client.post(f"{url}/inspect?part_id={query}", content=encode_image(draw_part(seed=seed))).json()[
                    "part_id"
                ]
                == expected
            )
    assert read_logged_rows("part_id") == [(expected,) for expected in queries.values()]


def test_health_fails_while_database_is_locked(client, database):
    with run_server(database=database) as (url, _):
        with closing(sqlite3.connect(database.path)) as locking_connection:
            locking_connection.execute("BEGIN IMMEDIATE")
            response = client.get(f"{url}/health")
        assert (response.status_code, "locked" in response.json()["error"]) == (503, True)
        assert client.get(f"{url}/health").status_code == 200
