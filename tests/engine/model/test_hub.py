"""A Hub that does not answer, refuses, or is slow. It is played by a server on loopback."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from engine.config import ModelConfig
from engine.errors import InputError
from engine.model import checkpoint, hub
from tests.servers import HOST, free_port

MODEL = ModelConfig(name="team/model")


class Refusing(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(self.server.status)
        self.send_header("X-Error-Code", self.server.code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)

    def point(port):
        template = f"http://{HOST}:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    return point


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (429, "", "limiting this machine's requests.*hf download team/model"),
        (503, "", "HTTP 503.*hf download team/model"),
        (401, "GatedRepo", "it is gated"),
        (404, "RepoNotFound", "the Hub has no such model"),
        (404, "EntryNotFound", "has no config.json"),
    ],
)
def test_a_refusal_is_named(point_at, status, code, said):
    with ThreadingHTTPServer((HOST, 0), Refusing) as server:
        server.status, server.code = status, code
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        with pytest.raises(InputError, match=said):
            checkpoint.read_config(MODEL)
        server.shutdown()


def test_a_hub_that_cannot_be_reached_is_named(point_at):
    point_at(free_port())
    with pytest.raises(InputError, match=r"cannot be reached.*hf download team/model"):
        checkpoint.read_config(MODEL)


def test_being_set_offline_is_named(point_at, monkeypatch):
    point_at(free_port())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE is set.*hf download team/model"):
        checkpoint.read_config(MODEL)


def test_a_download_is_reported_only_while_it_grows(point_at, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "_POLL_SECONDS", 0.01)
    (blobs := tmp_path / "models--team--model" / "blobs").mkdir(parents=True)
    (blobs / "config").write_bytes(os.urandom(2**16))
    arrived = threading.Event()
    sizes = []
    with hub.reporting_download(MODEL.name, lambda size: (sizes.append(size), arrived.set())):
        assert not arrived.wait(0.1)
        (blobs / "weights.incomplete").write_bytes(os.urandom(2**20))
        assert arrived.wait(30)
    assert 0 < sizes[-1] <= 2**20 + 2**14
