"""Connects other processes of the same user to an embedded engine's hub, through a Unix socket."""

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, cast

from perdure.shared.fork_safety import close_on_fork
from perdure.shared.messaging.transports import reconnecting
from perdure.shared.messaging.transports.reconnecting import CLOSE_TIMEOUT_S, MAX_BUFFER_BYTES
from perdure.shared.transport import MAX_FRAME_BYTES, TransportError
from perdure.shared.transport.hub import Hub

MAX_PATH_BYTES = 103  # macOS; Linux allows 107
# A packet is this header (address length, frame length), an address and a frame. The first packet
# is a handshake: the JSON list [namespace, *addresses], to which the server replies its namespace.
_HEADER = struct.Struct("!BI")


def resolve_socket_path(db: str | os.PathLike[str]) -> Path:
    """Returns `<db>.sock`, or a path in a private directory if that one is too long."""
    path = Path(f"{Path(db).resolve()}.sock")
    if len(bytes(path)) <= MAX_PATH_BYTES:
        return path
    # Not TMPDIR, which can be long too, and can differ between the client and the server.
    directory = Path(f"/tmp/perdure-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    directory_stat = directory.lstat()
    if directory_stat.st_uid != os.getuid() or directory_stat.st_mode & 0o077:
        raise PermissionError(f"{directory} must be owned by uid {os.getuid()} and have mode 0700")
    return directory / f"{hashlib.sha256(bytes(path)).hexdigest()[:32]}.sock"


class _FramedProtocol(asyncio.Protocol):
    """One end of a connection. `on_packet` gets each address and frame."""

    on_packet: Callable[[str, bytes], None]

    def __init__(self) -> None:
        # Await it through `shield` or `wait`, so that cancelling a task does not cancel it.
        self.disconnected: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.stream = cast(asyncio.Transport, transport)
        # Otherwise the peer would not notice that this process has exited.
        self._cancel_close_on_fork = close_on_fork(transport.get_extra_info("socket").fileno())

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_close_on_fork()
        self.disconnected.set_result(None)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size and not self.stream.is_closing():
            address_bytes, frame_bytes = _HEADER.unpack_from(buffer)
            start = _HEADER.size + address_bytes
            if frame_bytes > MAX_FRAME_BYTES:
                self.stream.abort()
            if len(buffer) < start + frame_bytes:
                return
            address = buffer[_HEADER.size : start].decode("latin-1")
            frame = bytes(buffer[start : start + frame_bytes])
            del buffer[: start + frame_bytes]
            self.on_packet(address, frame)

    def write(self, frame: bytes, address: str = "") -> None:
        if not self.stream.is_closing() and self.stream.get_write_buffer_size() < MAX_BUFFER_BYTES:
            self.stream.write(_HEADER.pack(len(address), len(frame)) + address.encode() + frame)


class _ClientConnection(_FramedProtocol):
    """The server's end of a connection, which relays between the client and the hub."""

    def __init__(self, hub: Hub, namespace: str, connections: set[_ClientConnection]) -> None:
        super().__init__()
        self._hub_transport = hub.connect()
        self._namespace = namespace
        self._connections = connections
        self.on_packet = self._handle_handshake

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connections.discard(self)
        self._hub_transport.unsubscribe_all()

    def _handle_handshake(self, _: str, handshake: bytes) -> None:
        try:
            namespace, *addresses = map(str, json.loads(handshake))
        except ValueError, TypeError:
            self.stream.abort()
            return
        self.write(self._namespace.encode())
        if namespace == self._namespace:
            self._hub_transport.subscribe(addresses, self.write)
            self.on_packet = self._hub_transport.send
        else:
            self.stream.close()


class UnixSocketServer:
    """Serves `hub` on the socket of the file `db`. Only the holder of its lock may start one."""

    def __init__(self, hub: Hub, db: str | os.PathLike[str], namespace: str) -> None:
        self._connections: set[_ClientConnection] = set()
        self._protocol_factory = lambda: _ClientConnection(hub, namespace, self._connections)
        self._db = db

    async def start(self) -> Self:
        listener = socket.socket(socket.AF_UNIX)
        try:
            self._path = resolve_socket_path(self._db)
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISSOCK(self._path.lstat().st_mode):
                    self._path.unlink()  # a stale socket from an engine that was killed
            listener.bind(str(self._path))
            self._path.chmod(0o600)  # before `listen`, so no other user can have connected
            loop = asyncio.get_running_loop()
            self._server = await loop.create_unix_server(self._protocol_factory, sock=listener)
        except OSError as error:
            listener.close()
            raise TransportError(f"cannot open the socket for {self._db}: {error}") from error
        self._cancel_close_on_fork = close_on_fork(listener.fileno())
        return self

    async def close(self) -> None:
        """Must be called before the file's lock is released."""
        self._cancel_close_on_fork()
        self._server.close()
        self._path.unlink(missing_ok=True)
        await asyncio.sleep(0)  # The hub delivers the roles' last frames in the next iteration.
        for connection in list(self._connections):
            connection.stream.close()
        if futures := [connection.disconnected for connection in self._connections]:
            await asyncio.wait(futures, timeout=CLOSE_TIMEOUT_S)
        for connection in list(self._connections):
            connection.stream.abort()


class SocketTransport(reconnecting.ReconnectingTransport):
    """Connects to the `UnixSocketServer` of the engine that owns the file `db`."""

    def __init__(self, db: str | os.PathLike[str], namespace: str) -> None:
        super().__init__()
        self._db = Path(db).resolve()
        self._namespace = namespace
        self._protocol: _FramedProtocol | None = None
        self.peer_name = f"the engine on {self._db}"

    def send(self, address: str, frame: bytes) -> None:
        if self._protocol is not None:
            self._protocol.write(frame, address)

    def set_aside(self, frame: bytes) -> None:
        """Drops the frame, because a hub has no dead-letter queue."""

    async def _connect(self) -> None:
        path, loop = resolve_socket_path(self._db), asyncio.get_running_loop()
        try:
            if os.getuid() not in (0, path.lstat().st_uid):
                raise PermissionError(f"{path} belongs to another user")
            _, protocol = await loop.create_unix_connection(_FramedProtocol, str(path))
        except FileNotFoundError, ConnectionRefusedError:
            raise ConnectionError("not running; start it with `perdure dev APP`") from None
        self._protocol = protocol
        reply: asyncio.Future[bytes] = loop.create_future()

        def handle_handshake(_: str, namespace: bytes) -> None:
            protocol.on_packet = lambda _, frame: self._deliver_frame(frame)
            reply.set_result(namespace)

        protocol.on_packet = handle_handshake
        protocol.write(json.dumps([self._namespace, *self._addresses]).encode())
        await asyncio.wait([reply, protocol.disconnected], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise ConnectionError("connection closed by peer")
        if (namespace := reply.result().decode()) != self._namespace:
            raise ConnectionError(f"it serves namespace {namespace!r}, not {self._namespace!r}")

    async def _monitor_connection(self) -> None:
        assert self._protocol is not None
        await asyncio.shield(self._protocol.disconnected)
        raise ConnectionError("connection closed by peer")

    async def _close_gracefully(self) -> None:
        if self._protocol is not None:
            self._protocol.stream.close()
            await asyncio.shield(self._protocol.disconnected)

    async def _abort_connection(self) -> None:
        protocol, self._protocol = self._protocol, None
        if protocol is not None and not protocol.disconnected.done():
            protocol.stream.abort()
