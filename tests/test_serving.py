"""`serve`, on loopback servers that the tests start."""

import base64
import contextlib
import http.client
import json
import shlex
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_docs import read_code_blocks
from text_fixtures import TOPICS, create_ticket

import fixmatch_boss
from fixmatch_boss.serving.batching import Batcher
from fixmatch_boss.serving.request_items import MAX_ITEM_COUNT
from fixmatch_boss.serving.server import MAX_REQUEST_BYTES, start_server

TOKEN = "a-token-for-the-tests"
JSON_TYPE = "application/json"


@pytest.fixture(scope="module")
def text_run(text_job, tmp_path_factory):
    return fixmatch_boss.train(**text_job.flags, train_dir=tmp_path_factory.mktemp("text") / "run")


@contextlib.contextmanager
def serve_run(run, cache_dir=None, **options):
    run = fixmatch_boss.load(run.directory, cache_dir)
    with start_server(run, "127.0.0.1", 0, **options) as (server, address):
        threading.Thread(target=server.run, daemon=True).start()
        yield address.removeprefix("http://")


def send_request(host, body, content_type=JSON_TYPE, path="/predict", **headers):
    """Return the status and the parsed body of the response."""
    with contextlib.closing(http.client.HTTPConnection(host)) as connection:
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        method = "GET" if body is None else "POST"
        connection.request(method, path, content, {"Content-Type": content_type} | headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def assert_same_rows(rows, predictions):
    expected = predictions.to_pandas().astype(object).where(lambda x: x.notna(), None)
    for row, expected_row in zip(rows, expected.to_dict("records"), strict=True):
        assert list(row) == list(expected_row)
        assert row == pytest.approx(expected_row | {"path": row["path"]}, abs=0.01)


def test_concurrent_texts_get_predicts_columns_and_leave_nothing_in_the_cache(text_run, tmp_path):
    texts = [create_ticket(topic, seed) for topic in TOPICS for seed in range(100, 108)]
    batches = [[text, "", None, texts[0]] for text in texts]
    with serve_run(text_run, tmp_path, probabilities=True, min_confidence=0.5) as host:
        files = set(tmp_path.rglob("*"))
        with ThreadPoolExecutor(16) as executor:
            replies = list(executor.map(lambda x: send_request(host, {"texts": x}), batches))
        _, single = send_request(host, texts[1].encode("utf-16"), "text/plain; charset=utf-16")
        assert send_request(host, {"texts": []}) == (200, {"predictions": []})
    assert set(tmp_path.rglob("*")) == files
    for batch, (_, reply) in zip([*batches, texts[1:2]], [*replies, (200, single)], strict=True):
        expected = text_run.predict(batch, min_confidence=0.5, probabilities=True)
        assert_same_rows(reply["predictions"], expected)
    assert [row["status"] for row in replies[0][1]["predictions"]][1:3] == ["unreadable"] * 2


def test_images_are_taken_as_bytes_and_never_as_paths(trained_run, job):
    path = job.images["test"] / "007/0.png"
    with serve_run(trained_run) as host:
        _, raw = send_request(host, path.read_bytes(), "image/png")
        images = [base64.b64encode(path.read_bytes()).decode(), str(path), path.as_uri(), "", 7]
        _, many = send_request(host, {"images": images})
        _, named = send_request(host, str(path).encode(), "text/plain")
    for reply in (raw, many):
        assert_same_rows(reply["predictions"][:1], trained_run.predict(path))
    others = [*many["predictions"][1:], *named["predictions"]]
    assert [row["status"] for row in others] == ["unreadable"] * 5


def test_embeddings_are_served_and_a_wrong_width_is_refused(tmp_path):
    vectors = np.tile(np.eye(2, 8), (20, 1)) + np.random.default_rng(0).normal(0, 0.1, (40, 8))
    sources = {"labeled": (vectors[:2], ["a", "b"]), "unlabeled": vectors}
    run = fixmatch_boss.train(**sources, modality="embedding", train_dir=tmp_path / "run")
    with serve_run(run) as host:
        _, reply = send_request(host, {"embeddings": [vectors[3].tolist(), [], ["1"] * 8]})
        status, error = send_request(host, {"embedding": [1, 2]})
    assert [row["label"] for row in reply["predictions"]] == ["b", None, None]
    assert status == 400 and "2 dimensions" in error["error"]


def test_a_text_that_names_a_file_is_classified_as_that_text(text_run, tmp_path):
    (path := tmp_path / "ticket.txt").write_text(create_ticket("billing", 0))
    with serve_run(text_run) as host:
        _, reply = send_request(host, {"text": str(path)})
    assert_same_rows(reply["predictions"], text_run.predict([str(path)]))
    assert reply["predictions"][0]["confidence"] != pytest.approx(
        text_run.predict(path).confidence[0]
    )


def test_bad_requests_are_refused_with_their_cause(text_run):
    with serve_run(text_run) as host:
        for body, content_type, status, cause in [
            (b"{", JSON_TYPE, 400, "not valid JSON"),
            (b"[" * 100_000, JSON_TYPE, 400, "not valid JSON"),
            ({"texts": "one"}, JSON_TYPE, 400, "must be"),
            ({"path": "a.txt"}, JSON_TYPE, 400, "must be"),
            (b"\xff", "text/plain", 400, "charset"),
            ({"text": "a"}, "application/x-www-form-urlencoded", 415, "Content-Type"),
            ({"texts": ["a"] * (MAX_ITEM_COUNT + 1)}, JSON_TYPE, 413, "Send several"),
        ]:
            actual_status, reply = send_request(host, body, content_type)
            assert actual_status == status and cause in reply["error"]
        connection = http.client.HTTPConnection(host)
        connection.request("POST", "/predict", headers={"Content-Length": MAX_REQUEST_BYTES + 1})
        assert connection.getresponse().status == 413  # although no byte of the body was sent


def test_other_hosts_and_web_pages_need_a_token(text_run, cli):
    body = {"text": "a"}
    with serve_run(text_run) as host:
        assert send_request(host, body, Host="other.example")[0] == 403
        assert send_request(host, body, Origin="http://other.example")[0] == 403
    with serve_run(text_run, token=TOKEN) as host:
        assert send_request(host, None, path="/health") == (200, {"status": "ok"})
        for header, status in (("", 401), (f"Bearer {TOKEN}é", 401), (f"Bearer {TOKEN}", 200)):
            assert send_request(host, body, Host="other.example", Authorization=header)[0] == status
    process = cli("serve", f"--train_dir={text_run.directory}", "--host=0.0.0.0")
    assert process.returncode == 2 and "FIXMATCH_BOSS_TOKEN" in process.stderr


def test_one_requests_failure_does_not_reach_its_batch():
    def invert_items(items):
        is_released.wait()
        return [1 / item for item in items]

    is_released, batcher = threading.Event(), Batcher(invert_items, thread_count=1)
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(batcher, items) for items in ([1], [0], [2, 4], [5])]
        threading.Timer(0.1, is_released.set).start()
    batcher.stop_threads()
    assert isinstance(futures.pop(1).exception(), ZeroDivisionError)
    assert [future.result() for future in futures] == [[1], [0.5, 0.25], [0.2]]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_manuals_commands(text_run, get_run, job, launch_cli, tmp_path):
    serve_line, *curl_lines = "".join(read_code_blocks("docs/serving.md", "sh")).splitlines()
    shutil.copy(job.images["test"] / "007/0.png", tmp_path / "new.jpg")
    cases = zip((text_run, get_run("pretrained")), curl_lines, ("0", "new.jpg"), strict=True)
    for run, curl_line, expected_path in cases:
        flags = f"--train_dir={run.directory}", "--port=0"  # these override the manual's
        with launch_cli(*shlex.split(serve_line)[1:], *flags) as process:
            try:
                host = process.stdout.readline().split("/")[2]
                command = [
                    *shlex.split(curl_line.replace("127.0.0.1:8000", host)),
                    "--noproxy",
                    "*",
                ]
                output = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
            finally:
                process.terminate()
        row = json.loads(output.stdout)["predictions"][0]
        assert row["path"] == expected_path and row["label"] in run.classes
