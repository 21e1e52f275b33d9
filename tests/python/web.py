"""A web server on loopback that keeps a log and can misbehave, and fixtures around it."""

import contextlib
import os
import re
import threading
import zlib
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

NOWHERE = "http://127.0.0.1:0"
"""No server can have this port."""


@dataclass
class Request:
    target: str
    headers: Message
    connection: int
    method: str

    @property
    def name(self):
        """A proxy's request has the server's origin in front of it."""
        return unquote(re.sub("^(http://[^/]*)?/", "", self.target.partition("?")[0]))

    @property
    def range(self):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups()
        return range(int(first), int(last) + 1)


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    cut_at: int | None = None
    """The bytes of the body after which the connection ends,"""
    stalls: bool = False
    """or goes silent."""


def s3_error(status, code, more="", **headers):
    body = f"<?xml version='1.0'?><Error><Code>{code}</Code>{more}</Error>".encode()
    return Reply(status, {name.replace("_", "-"): text for name, text in headers.items()}, body)


class Web(ThreadingHTTPServer):
    """Serves `files`. `meddle(request, reply)` may change the reply, or give another."""

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []
        self.meddle = lambda request, reply: None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def put(self, name, content):
        self.files[name] = content, f'"{zlib.crc32(content):x}"'
        return f"{self.origin}/{name}"

    def put_folder(self, name, folder):
        for path in folder.iterdir():
            self.put(f"{name}/{path.name}", path.read_bytes())
        return f"{self.origin}/{name}/"

    def answer(self, request):
        if request.name not in self.files:
            return s3_error(404, "NoSuchKey")
        content, tag = self.files[request.name]
        if "Range" not in request.headers:
            return Reply(200, {"ETag": tag}, content)
        first, end = request.range.start, min(request.range.stop, len(content))
        if first >= end:
            return Reply(416, {"Content-Range": f"bytes */{len(content)}"})
        headers = {"ETag": tag, "Content-Range": f"bytes {first}-{end - 1}/{len(content)}"}
        return Reply(206, headers, content[first:end])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        target = self.requestline.split()[1]
        request = Request(target, self.headers, self.client_address[1], self.command)
        self.server.requests.append(request)
        reply = self.server.answer(request)
        reply = self.server.meddle(request, reply) or reply
        self.send_response(reply.status)
        for name, text in ({"Content-Length": len(reply.body)} | reply.headers).items():
            if text is not None:
                self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut_at])
        if reply.stalls:
            self.server.closing.wait()
        self.close_connection = reply.cut_at is not None

    do_HEAD = do_POST = do_GET  # noqa: N815


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """Hides this machine's credentials, proxies and endpoints. Gives a way to set variables."""
    hidden = re.compile(
        r"(AWS_|BOTO_|HF_|HUGGING_?FACE_|TRANSFORMERS_OFFLINE|HEADRACE_HTTP|HEADRACE_BEARER|SSL_CERT).*|.*_(CA_BUNDLE|PROXY)"
    )
    for name in list(os.environ):
        if hidden.fullmatch(name.upper()):
            monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name, False) if value is None else monkeypatch.setenv(
                name, str(value)
            )

    set_variables(HOME=tmp_path, XDG_CACHE_HOME=None)
    set_variables(HF_ENDPOINT=NOWHERE, AWS_ENDPOINT_URL=NOWHERE, AWS_EC2_METADATA_DISABLED="true")
    return set_variables


@pytest.fixture
def web(settings):
    """It is also the S3 endpoint."""
    with Web() as server:
        settings(AWS_ENDPOINT_URL=server.origin)
        yield server


@pytest.fixture
def other_web(settings):
    with Web() as server:
        yield server
