"""The HTTP server for probes and metrics. Its threads respond while the event loop is blocked."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

from perdure.shared.errors import SettingsError

logger = logging.getLogger("perdure")

POLL_INTERVAL_S = 0.1


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"

    @classmethod
    def from_check(cls, problem: str | None) -> Response:
        return cls(200 if problem is None else 503, f"{problem or 'ok'}\n".encode())


class TelemetryServer(ThreadingTCPServer):  # HTTPServer does a DNS lookup, which can hang.
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, routes: Mapping[str, Callable[[], Response]]) -> None:
        self.routes = routes
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _RequestHandler)
        except (OSError, OverflowError) as error:
            raise SettingsError(
                f"cannot serve probes and metrics on {host}:{port}: {error}; "
                "check PERDURE_TELEMETRY_HOST and PERDURE_TELEMETRY_PORT"
            ) from None
        threading.Thread(target=self.serve_forever, args=[POLL_INTERVAL_S], daemon=True).start()
        logger.info("serving probes and metrics on %s port %d", host, self.server_address[1])

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("a probe or a scrape failed", exc_info=True)

    async def stop(self) -> None:
        await asyncio.to_thread(self.shutdown)
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: TelemetryServer
    timeout = 10

    def do_GET(self) -> None:
        self.wfile.write(self._send_headers())

    def do_HEAD(self) -> None:
        self._send_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send_headers(self) -> bytes:
        """Sends the status line and the headers, and returns the body."""
        routes = self.server.routes
        handler = routes.get(self.path.partition("?")[0])
        response = handler() if handler else Response(404, f"try {', '.join(routes)}\n".encode())
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        self.end_headers()
        return response.body
