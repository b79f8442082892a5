"""The in-memory hub, and the Unix socket that connects other processes to it."""

import asyncio
import contextvars
import socket
from collections import defaultdict

import pytest

from perdure.shared.messaging.transports import unix_socket
from perdure.shared.messaging.transports.unix_socket import (
    SocketTransport,
    UnixSocketServer,
    resolve_socket_path,
)
from perdure.shared.transport import TransportError
from perdure.shared.transport.hub import Hub
from perdure.testing.contracts import TransportContract


class TestHub(TransportContract):
    @pytest.fixture
    def new_transport(self):
        hubs = defaultdict(Hub)
        return lambda namespace: hubs[namespace].connect()


class TestSocket(TransportContract):
    @pytest.fixture
    async def new_transport(self, tmp_path):
        db_paths, servers = {}, []

        class TransportWithServer(SocketTransport):
            def __init__(self, namespace):
                self.is_first = namespace not in db_paths
                db_paths.setdefault(namespace, tmp_path / f"{len(db_paths)}.db")
                super().__init__(db_paths[namespace], namespace)

            async def open(self, *arguments):
                if self.is_first:
                    servers.append(await UnixSocketServer(Hub(), self._db, self._namespace).start())
                await super().open(*arguments)

        yield TransportWithServer
        for server in servers:
            await server.close()


@pytest.fixture
def db(tmp_path):
    return tmp_path / "p.db"


@pytest.fixture
async def hub(db):
    hub = Hub()
    server = await UnixSocketServer(hub, db, "default").start()
    yield hub
    await server.close()


@pytest.mark.parametrize("subdirectory", ["", "deep" * 40], ids=["short path", "long path"])
async def test_a_client_reconnects_to_a_new_server(tmp_path, open_peer, subdirectory):
    (tmp_path / subdirectory).mkdir(exist_ok=True)
    db = tmp_path / subdirectory / "p.db"
    first_server = await UnixSocketServer(Hub(), db, "default").start()
    assert resolve_socket_path(db).stat().st_mode & 0o777 == 0o600
    follower = await open_peer(SocketTransport(db, "default"), "follower")
    await first_server.close()
    follower.send("leader", b"dropped")
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(str(resolve_socket_path(db)))

    hub = Hub()
    leader = await open_peer(hub.connect(), "leader")
    second_server = await UnixSocketServer(hub, db, "default").start()
    await follower.wait_for_reconnect()
    follower.send("leader", b"hello")
    assert await leader.receive() == b"hello"
    leader.send("follower", b"last frame")
    await second_server.close()
    assert await follower.receive() == b"last frame"
    assert not resolve_socket_path(db).exists()


async def test_the_senders_context_is_not_propagated(open_peer):
    hub, user = Hub(), contextvars.ContextVar("user", default="anonymous")
    received_users = asyncio.Queue()
    await hub.connect().open(["receiver"], lambda _: received_users.put_nowait(user.get()), print)
    sender = await open_peer(hub.connect(), "sender")
    with user.set("alice"):
        sender.send("receiver", b"")
    assert await received_users.get() == "anonymous"


async def test_the_error_without_a_server_names_the_dev_command(db, open_peer):
    with pytest.raises(TransportError, match="perdure dev"):
        await open_peer(SocketTransport(db, "default"), "follower")


async def test_another_namespace_is_rejected(hub, db, open_peer):
    with pytest.raises(TransportError, match="serves namespace 'default', not 'other'"):
        await open_peer(SocketTransport(db, "other"), "follower")


async def test_a_regular_file_at_the_socket_path_is_not_deleted(db):
    resolve_socket_path(db).write_text("content")
    with pytest.raises(TransportError, match="in use"):
        await UnixSocketServer(Hub(), db, "default").start()
    assert resolve_socket_path(db).read_text() == "content"
    resolve_socket_path(db).unlink()


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\0\1?", b"\0\0\0\0\2[]"])
async def test_invalid_data_closes_only_its_own_connection(hub, db, open_peer, data):
    follower = await open_peer(SocketTransport(db, "default"), "follower")
    reader, writer = await asyncio.open_unix_connection(resolve_socket_path(db))
    writer.write(data)
    assert await reader.read() == b""
    writer.close()
    follower.send("follower", b"still here")
    assert await follower.receive() == b"still here"


async def test_frames_are_dropped_if_the_buffer_is_full(hub, db, open_peer, monkeypatch):
    monkeypatch.setattr(unix_socket, "MAX_BUFFER_BYTES", 1_000_000)
    leader = await open_peer(hub.connect(), "leader")
    follower = await open_peer(SocketTransport(db, "default"), "follower")
    for _ in range(100):
        follower.send("leader", bytes(500_000))
    await follower.transport.close()
    await leader.receive()
    assert leader.frames.qsize() < 10
