"""Downloads from a loopback server that imitates the Hugging Face Hub."""

import hashlib
import http.server
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from test_checkpoints import assert_same_weights, split_into_shards
from text_fixtures import write_bert

from libml.backbones.hub import find_file, load_backbone
from libml.errors import UserError
from libml.io.download import RemoteFile, download_file

CONTENT = np.random.default_rng(0).bytes(5000)


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.server.directory / self.path.rpartition("/")[2]
        status, code = server.error or (404, "EntryNotFound")
        if server.error or not path.exists():
            return self.send_headers(status, {"X-Error-Code": code, "Content-Length": 0})
        content = path.read_bytes()
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.supports_ranges
        if start >= len(content):
            return self.send_headers(416, {"Content-Length": 0})
        headers = {
            "ETag": hashlib.sha256(content).hexdigest(),
            "Content-Length": len(content) - start,
        }
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.send_headers(206 if start else 200, headers)
        if self.command == "GET":
            if path.suffix == ".safetensors":
                content = server.transform_body(content)
                server.offsets.append(start)
            self.wfile.write(content[start:])

    do_HEAD = do_GET

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": "c" * 40}).items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.directory, server.offsets = write_bert(tmp_path / "remote"), []
        server.error, server.supports_ranges, server.transform_body = None, True, bytes
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": 1000,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["weights", "dataset"])
def fetch_content(request, server, tmp_path):
    """A function that downloads CONTENT and returns the saved bytes."""
    (server.directory / "model.safetensors").write_bytes(CONTENT)

    def fetch_content():
        if request.param == "weights":
            return find_file("owner/model", "model.safetensors").read_bytes()
        remote = RemoteFile(f"{server.url}/model.safetensors", hashlib.md5(CONTENT).hexdigest())
        download_file(remote, tmp_path / "dataset", "")
        return (tmp_path / "dataset").read_bytes()

    return fetch_content


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_is_resumed(server, fetch_content, supports_ranges):
    server.transform_body = lambda content: content[:2000]
    with pytest.raises(UserError, match="Repeat the command to resume"):
        fetch_content()
    server.transform_body, server.supports_ranges, server.offsets = bytes, supports_ranges, []
    assert fetch_content() == fetch_content() == CONTENT
    assert server.offsets == [2000 if supports_ranges else 0]


def test_interrupt_during_verification_needs_no_transfer(server, fetch_content, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hashlib, "file_digest", raise_interrupt)
        fetch_content()
    assert fetch_content() == CONTENT and server.offsets == [0]


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_very_long_timeout_does_not_overflow(server, monkeypatch, name):
    monkeypatch.setattr(constants, name, 1_500_000_000)
    expected = (server.directory / "model.safetensors").read_bytes()
    assert find_file("owner/model", "model.safetensors").read_bytes() == expected


def test_corrupt_download_is_discarded(server, fetch_content):
    server.transform_body = lambda content: content[::-1]
    with pytest.raises(UserError, match="(?i)checksum"):
        fetch_content()
    server.transform_body = bytes
    assert fetch_content() == CONTENT and server.offsets == [0, 0]


@pytest.mark.parametrize("config_is_public", [False, True])
@pytest.mark.parametrize(
    "code, message", [("GatedRepo", "gated.*HF_TOKEN"), ("RepoNotFound", "spelling.*HF_TOKEN")]
)
def test_refused_access_is_named(server, code, message, config_is_public):
    if config_is_public:
        find_file("owner/model", "config.json")
    server.error = 401, code
    with pytest.raises(UserError, match=message):
        load_backbone("owner/model", 16).read_weights()


def test_sharded_repository_loads_and_then_needs_no_server(server):
    expected = load_backbone(str(server.directory), 16).read_weights()
    split_into_shards(server.directory)
    assert_same_weights(load_backbone("owner/model", 16).read_weights(), expected)
    server.error = 400, "Unavailable"
    assert_same_weights(load_backbone("owner/model", 16).read_weights(), expected)


def test_repository_without_safetensors_gets_conversion_advice(server):
    (server.directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match="pytorch_model.bin, with save_pretrained"):
        load_backbone("owner/model", 16).read_weights()
