"""An HTTP proxy on loopback that fails as an object store, or the way to it, does.

As a program, ``proxy.py PORT SERVERS_PORT`` answers 503 while ``outage.flag`` lies in its working
folder, and lists the requests in ``requests.jsonl``.
"""

import contextlib
import http.client
import http.server
import json
import os
import socket
import struct
import sys
import threading
import time
from dataclasses import dataclass


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    fault: str | None = None
    answer_bytes: int = 0


class Proxy(http.server.ThreadingHTTPServer):
    """``rule(request)`` may change the request, and returns None or one of the faults below."""

    request_queue_size = 128

    def __init__(self, upstream, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.rule = lambda request: None
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def once(self, fault, where=lambda request: True):
        left = [fault]

        def rule(request):
            with contextlib.suppress(IndexError):
                return left.pop() if where(request) else None

        self.rule = rule

    def faults(self):
        return [request.fault for request in self.requests if request.fault]

    def on_served(self, request):
        pass

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # A client may hang up.
            super().handle_error(request, address)


def answer(status, code="", headers=None, body=None):
    """The request does not reach the server."""

    def answered(exchange):
        exchange.receive()
        text = f"<Error><Code>{code}</Code></Error>" if body is None else body
        exchange.reply(status, (headers or {}).items(), text.encode())

    return answered


def dropped(exchange):
    """The connection is reset before the request has arrived."""
    exchange.reset()


def answer_lost(exchange):
    """The server carries the request out, and then the connection is reset."""
    exchange.forward(exchange.receive())
    exchange.reset()


def cut_short(exchange):
    """The connection is reset in the middle of the answer."""
    status, headers, body = exchange.forward(exchange.receive())
    exchange.reply(status, headers, body[: len(body) // 2])
    exchange.reset()


def stalled(exchange):
    """Nothing more comes, until the client gives up."""
    exchange.rfile.read()
    exchange.close_connection = True


def slow(seconds):
    """The longer of the request's and the answer's body takes this long, and never pauses long."""

    def slowed(exchange):
        sent = exchange.receive(seconds)
        exchange.reply(*exchange.forward(sent), seconds=0 if sent else seconds)

    return slowed


def _as_for_s3(headers):
    """GCS's XML API is S3's, but for the token and the condition. Its emulators lack that API."""
    del headers["authorization"]
    if headers.pop("x-goog-if-generation-match", None) == "0":
        headers["if-none-match"] = "*"
    return headers


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    _SLICES = 50

    def serve(self):
        request = self.entry = Request(self.command, self.path, self.headers)
        fault = self.server.rule(request)
        request.fault = fault and fault.__name__
        self.server.requests.append(request)
        if fault:
            fault(self)
        else:
            self.reply(*self.forward(self.receive()))
        self.server.on_served(request)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def receive(self, seconds=0):
        length = int(self.headers.get("Content-Length", 0))
        return b"".join(self.rfile.read(end - at) for at, end in self._paced(length, seconds))

    def forward(self, body):
        request = self.entry
        with contextlib.closing(http.client.HTTPConnection(*self.server.upstream)) as server:
            headers = dict(request.headers)
            if headers.get("authorization", "").startswith("Bearer"):
                headers = _as_for_s3(headers)
            server.request(request.method, request.path, body or None, headers)
            response = server.getresponse()
            return response.status, response.getheaders(), response.read()

    def reply(self, status, headers, body, seconds=0):
        self.send_response_only(status)
        headers = {name.lower(): value for name, value in headers}
        headers.pop("transfer-encoding", None)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.entry.answer_bytes = len(body)
            for at, end in self._paced(len(body), seconds):
                self.wfile.write(body[at:end])

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())
        self.close_connection = True

    def _paced(self, length, seconds):
        step = max(length // self._SLICES if seconds else length, 1)
        for at in range(0, length, step):
            time.sleep(seconds * step / length)
            yield at, min(at + step, length)

    def log_message(self, *_):
        pass


def _main(port, upstream):
    def note(request):
        fields = {key: value for key, value in vars(request).items() if key != "headers"}
        with open("requests.jsonl", "a") as file:
            file.write(json.dumps(fields) + "\n")

    proxy = Proxy(("127.0.0.1", int(upstream)), int(port))
    proxy.rule = lambda _: answer(503, "SlowDown") if os.path.exists("outage.flag") else None
    proxy.on_served = note
    print("listening", flush=True)
    proxy.serve_forever()


if __name__ == "__main__":
    _main(*sys.argv[1:])
