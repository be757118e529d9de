"""Loopback servers that misbehave: a proxy with seeded faults, and one with a fixed answer."""

import contextlib
import http.client
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = (
    "drop request",
    "cut request",
    "drop reply",
    "cut reply",
    "duplicate",
    "delay",
    "late copy",
)


@contextlib.contextmanager
def serving(answer, tls=None):
    """Serve `answer(handler, body)` for every request, and yield the port."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.suppress(OSError, http.client.HTTPException):
                answer(self, body)

        do_GET = do_POST = handle_any  # noqa: N815

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls is not None:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


def respond(handler, status, body=b"", headers=(), claimed_length=None):
    handler.send_response(status)
    for name, value in {**dict(headers), "Content-Length": claimed_length or len(body)}.items():
        handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


class Forwarder:
    def __init__(self, port, seed=0, fault_rate=0.0, prefix=""):
        self._port = port
        self._random = random.Random(seed)
        self._prefix = prefix
        self.fault_rate = fault_rate
        self.faults = Counter()

    def __call__(self, handler, body):
        fault = self._random.choice(FAULTS) if self._random.random() < self.fault_rate else None
        self.faults[fault] += 1
        if fault == "drop request":
            return
        if fault == "cut request":
            self._send(handler, body, sent=len(body) // 2).close()
            return
        if fault == "delay":
            time.sleep(self._random.uniform(0.1, 0.9))
        if fault == "duplicate":
            self._exchange(handler, body)
        status, reply, headers = self._exchange(handler, body)
        if fault != "drop reply":
            respond(
                handler, status, reply[: 5 if fault == "cut reply" else None], headers, len(reply)
            )
        if fault == "late copy":
            time.sleep(1.5)
            self._exchange(handler, body)

    def _send(self, handler, body, sent=None):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
        path = (
            handler.path.removeprefix(self._prefix)
            if handler.path.startswith(self._prefix)
            else "/x"
        )
        connection.request(handler.command, path, body[:sent], dict(handler.headers))
        return connection

    def _exchange(self, handler, body):
        with contextlib.closing(self._send(handler, body)) as connection:
            response = connection.getresponse()
            skipped = ("content-length", "transfer-encoding", "date")
            headers = {name: value for name, value in response.getheaders() if name not in skipped}
            return response.status, response.read(), headers
