"""A stand-in for an OpenAI-compatible judge, which can be made to fail."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeJudge(ThreadingHTTPServer):
    """Gives 5 to an answer that equals its reference, and otherwise a grade that follows the answer's bytes."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.fault = lambda request, data: None
        """May return a status and a body, or the text of a reply."""
        self.lock = threading.Lock()
        self.open_now = self.most_open = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has timed out is gone."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        judge = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        data = json.loads(request["messages"][1]["content"])
        with judge.lock:
            judge.requests.append(request | {"key": self.headers["Authorization"]})
            judge.open_now += 1
            judge.most_open = max(judge.most_open, judge.open_now)
        key = re.search(r"grade_\w+", request["messages"][0]["content"])[0]
        grade = 5 if data["answer"] == data["reference"] else 1 + sum(data["answer"].encode()) % 4
        reply = judge.fault(request, data) or json.dumps({"reason": f"It earns {grade}.", key: grade})
        with judge.lock:
            judge.open_now -= 1
        status, body = reply if isinstance(reply, tuple) else (200, {"choices": [{"message": {"content": reply}}]})
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
