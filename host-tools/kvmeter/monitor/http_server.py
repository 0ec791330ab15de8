# SPDX-License-Identifier: GPL-2.0-or-later
"""Serve the exporter's metrics over HTTP, so that no client can hold up another.

prometheus_client chooses the format. Its own server would also write each series anew for each
client, which takes longer for 1,000 VMs than a whole scrape may, and it never drops a client.
"""

import ctypes
import socket
import socketserver
import zlib
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs

from prometheus_client.exposition import choose_encoder, gzip_accepted

from kvmeter.errors import KvmeterError
from kvmeter.monitor.prometheus import OPENMETRICS, PLAIN_TEXT, Metrics, exposition
from kvmeter.progress import log

# Each client holds a descriptor, and may hold an old reading. Past this, the oldest is dropped.
MOST_CLIENTS = 64
_M_ARENA_MAX = -8
_GZIP_WINDOW_BITS = 31


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    # A client has this many seconds to ask, and as many to take each part of the answer.
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        metrics = {} if path == "/favicon.ico" else self.server.scrape()
        _, chosen = choose_encoder(self.headers.get("Accept", ""))
        headers = {"Content-Type": OPENMETRICS if "openmetrics" in chosen else PLAIN_TEXT}
        parts = exposition(metrics, headers["Content-Type"], parse_qs(query).get("name[]"))
        if gzip_accepted(self.headers.get("Accept-Encoding", "")):
            packer = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_GZIP_WINDOW_BITS)
            parts = [*map(packer.compress, parts), packer.flush()]
            headers["Content-Encoding"] = "gzip"
        self._answer(headers, parts)

    def do_OPTIONS(self) -> None:
        self._answer({"Allow": "OPTIONS,GET"}, [])

    def _answer(self, headers: dict[str, str], parts: list[bytes]) -> None:
        self.send_response(200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        self.wfile.writelines(parts)

    def handle(self) -> None:
        # A client that has given up is no news.
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: Any) -> None:
        pass


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: str, port: int, scrape: Callable[[], Metrics]) -> None:
        places = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)
        self.address_family, *_, place = places[0]
        super().__init__(place, _Handler)  # type: ignore[arg-type]
        self.scrape = scrape
        self._clients: list[socket.socket] = []

    def process_request(self, request: Any, client_address: Any) -> None:
        self._clients = [client for client in self._clients if client.fileno() >= 0] + [request]
        if len(self._clients) > MOST_CLIENTS:
            with suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)


def serve(address: str, port: int, scrape: Callable[[], Metrics]) -> None:
    # glibc would give threads heaps of their own, and each would grow to fit a whole scrape.
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    try:
        server = _Server(address, port, scrape)
    except (OSError, UnicodeError) as error:
        raise KvmeterError(
            f"cannot listen on port {port} of {address}: {getattr(error, 'strerror', error)}; "
            "choose another --port or --address"
        ) from error
    host = f"[{address}]" if ":" in address else address
    log.info("Serving http://%s:%d/metrics", host, server.server_address[1])
    server.serve_forever()
