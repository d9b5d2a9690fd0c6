"""A team's set-up on loopback: PostgreSQL, an MLflow server on it, and a gate that asks for a password."""

import base64
import contextlib
import http.client
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import wait_for

HOST = "127.0.0.1"
USER, PASSWORD, TOKEN = "team", "pa55-w0rd@x", "t0ken-0f-the-team"


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _running(command, is_ready, log, stop, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
    try:
        wait_for(lambda: process.poll() is not None or is_ready(), 300)
        assert process.poll() is None, log.read_text()
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, stop)
        process.wait()


@contextlib.contextmanager
def postgres():
    """Yields its address."""
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), *filter(None, [shutil.which("initdb")])]
    if not found:
        pytest.skip("PostgreSQL is not installed")
    pytest.importorskip("psycopg2")
    programs, port = Path(found[-1]).resolve().parent, str(free_port())
    # Not in pytest's folder, which the `postgres` user cannot enter.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "postgres")
            options |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        create = [programs / "initdb", "-D", "data", "-U", "mlflow", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(create, check=True, capture_output=True, **options)
        serve = [programs / "postgres", "-D", "data", "-h", HOST, "-p", port, "-k", "", "-F"]
        probe = [programs / "pg_isready", "-q", "-h", HOST, "-p", port]
        with _running(serve, lambda: not subprocess.run(probe).returncode, folder / "log", signal.SIGQUIT, **options):
            yield f"postgresql+psycopg2://mlflow@{HOST}:{port}/postgres"


def _is_healthy(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as server:
        server.request("GET", "/health")
        return server.getresponse().status == 200


def mlflow_server(database, folder, port):
    # The server contacts Docker at start-up if it can find it.
    path = [place for place in os.get_exec_path() if not shutil.which("docker", path=place)]
    switches = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--backend-store-uri", database]
    command += ["--artifacts-destination", folder / "artifacts", "--host", HOST, "--port", str(port), "--workers", "1"]
    environment = os.environ | switches | {"PATH": os.pathsep.join(path)}
    return _running(command, lambda: _is_healthy(port), folder / "log", signal.SIGKILL, cwd=folder, env=environment)


class Gate(ThreadingHTTPServer):
    """Passes requests with the right credentials on to a server, unless it is told to misbehave."""

    def __init__(self, server_port):
        super().__init__((HOST, 0), _Passage)
        self.upstream, self.address = server_port, f"http://{HOST}:{self.server_port}"
        self.is_down = lambda path: False
        self.rejects = lambda path, body: False
        self.loses_answer = lambda path: False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Passage(BaseHTTPRequestHandler):
    def _pass_on(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down(self.path):
            return
        given = self.headers.get("Authorization", "")
        if given not in (f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}", f"Bearer {TOKEN}"):
            kind, _, secret = given.partition(" ")
            # Like a careless proxy, it quotes what it was given.
            self._answer(401, b"Refused: " + (base64.b64decode(secret) if kind == "Basic" else secret.encode()))
            return
        if self.server.rejects(self.path, body):
            self._answer(400, b'{"error_code": "INVALID_PARAMETER_VALUE", "message": "Not on this server"}')
            return
        with contextlib.closing(http.client.HTTPConnection(HOST, self.server.upstream)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            answer = server.getresponse()
            content = answer.read()
        if not self.server.loses_answer(self.path):
            self._answer(answer.status, content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _pass_on

    def _answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
