"""Stands between clients and an HTTP server, to count requests and to delay each."""

import fcntl
import multiprocessing
import os
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

PIPE_SIZE = 1 << 20


class Relay:
    """In processes of its own. Requests must have no body. Replies never leave the kernel."""

    def __init__(self, endpoint: str, delay_seconds: float) -> None:
        self._server = ("127.0.0.1", urlsplit(endpoint).port or 80)
        self._delay_seconds = delay_seconds
        context = multiprocessing.get_context("fork")
        self._requests = context.Value("q", 0)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            # The threads of one process would wait for each other's GIL, and slow the replies.
            self._processes = [
                context.Process(target=self._accept, args=(listener,), daemon=True)
                for _ in os.sched_getaffinity(0)
            ]
            for process in self._processes:
                process.start()

    @property
    def requests(self) -> int:
        return int(self._requests.value)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0],)).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection(self._server) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=_pass_on, args=(server, client))
            replies.start()
            with suppress(OSError):
                self._pass_requests(client, server)
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            replies.join()

    def _pass_requests(self, client: socket.socket, server: socket.socket) -> None:
        request = b""
        while part := client.recv(1 << 16):
            request += part
            if request.endswith(b"\r\n\r\n"):
                with self._requests.get_lock():
                    self._requests.value += 1
                time.sleep(self._delay_seconds)
                server.sendall(request)
                request = b""


def _pass_on(source: socket.socket, sink: socket.socket) -> None:
    pipe_out, pipe_in = os.pipe()
    with suppress(PermissionError):  # A user's pipes have a limit.
        fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
    with suppress(OSError):
        while left := os.splice(source.fileno(), pipe_in, PIPE_SIZE):
            while left:
                left -= os.splice(pipe_out, sink.fileno(), left)
        sink.shutdown(socket.SHUT_WR)
    os.close(pipe_out)
    os.close(pipe_in)
