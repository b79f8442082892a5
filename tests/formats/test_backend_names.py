"""Pins the names and layouts that each backend stores, or shares with processes of release 0.1.0.

Each test uses the backend through its interface, and checks the result with an independent client.
"""

import asyncio
import hashlib
import os
import secrets
import sqlite3
from contextlib import closing
from pathlib import Path

import aio_pika
import msgspec
import pytest
import redis

from perdure.shared import backends
from perdure.shared.config.settings import Settings
from perdure.shared.store import Commit
from perdure.shared.transport.hub import Hub
from tests.support.polling import wait_until


async def write_sample_data(settings):
    commit = Commit(
        3,
        b"",
        b"fence",
        appends=[("log", 0, [b"first", b"second"])],
        puts=[("table", "name", b"value")],
        index_adds=[("index", b"entry")],
    )
    store = await backends.open_store(settings, create=True)
    assert await store.commit([commit]) == [True]
    assert await store.swap("layout", "name", None, b"value")
    await store.close()


async def test_redis_keys_are_pinned(redis_url, namespace):
    await write_sample_data(
        Settings(redis_url=redis_url, amqp_url="amqp://unused", namespace=f"{namespace}:{{é}}")
    )
    prefix = f"perdure:{namespace}%3A%7B%C3%A9%7D:"
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        assert len(client.keys(f"{prefix}*")) == 5
        assert client.get(prefix + "{3}:#fence") == "fence"
        assert client.lrange(prefix + "{3}:log", 0, -1) == ["first", "second"]
        assert client.hgetall(prefix + "{3}:table") == {"name": "value"}
        assert client.zrange(prefix + "{3}:index", 0, -1) == ["entry"]
        assert client.zscore(prefix + "{3}:index", "entry") == 0
        assert client.hgetall(prefix + "{catalog}:layout") == {"name": "value"}


async def test_sqlite_schema_and_rows_are_pinned(tmp_path):
    path = tmp_path / "perdure.db"
    await write_sample_data(Settings(db=str(path), namespace="shop"))
    assert (tmp_path / "perdure.db.lock").exists()
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA application_id").fetchone() == (0x50524452,)
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
        tables = {}
        for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
            cursor = db.execute(f"SELECT * FROM {name}")
            tables[name] = " ".join(column[0] for column in cursor.description), sorted(cursor)
    assert tables == {
        "fences": ("namespace shard fence", [("shop", 3, b"fence")]),
        "logs": (
            "namespace shard key stop entries",
            [("shop", 3, "log", 2, msgspec.msgpack.encode([b"first", b"second"]))],
        ),
        "fields": (
            "namespace shard key name value",
            [("shop", -1, "layout", "name", b"value"), ("shop", 3, "table", "name", b"value")],
        ),
        "indexes": ("namespace shard key entry", [("shop", 3, "index", b"entry")]),
    }


@pytest.mark.parametrize("suffix", ["", ".é"], ids=["plain namespace", "hashed namespace"])
async def test_rabbitmq_names_are_pinned(amqp_url, namespace, suffix, monkeypatch):
    monkeypatch.setattr(secrets, "token_hex", lambda byte_count: "ab" * byte_count)
    settings = Settings(redis_url="redis://unused", amqp_url=amqp_url, namespace=namespace + suffix)
    exchange_name = f"perdure.{namespace}"
    if suffix:
        exchange_name += "__:" + hashlib.sha256(settings.namespace.encode()).hexdigest()[:32]
    transport, frames = backends.create_transport(settings), asyncio.Queue()
    await transport.open(["role", "topic"], frames.put_nowait, print)
    async with await aio_pika.connect(amqp_url) as connection, connection.channel() as channel:
        # The broker rejects a declaration whose type or arguments differ from the existing ones.
        exchange = await channel.declare_exchange(exchange_name, "direct", durable=True)
        dead_letters = await channel.declare_queue(
            f"{exchange_name}.rejected",
            durable=True,
            arguments={
                "x-queue-type": "classic",
                "x-max-length": 1_000,
                "x-max-length-bytes": 67_108_864,
            },
        )
        for routing_key in "role", "topic", "set.aside":
            await exchange.publish(aio_pika.Message(routing_key.encode()), routing_key)
        assert [await frames.get(), await frames.get()] == [b"role", b"topic"]
        dead_letter = await wait_until(lambda: dead_letters.get(no_ack=True, fail=False))
        assert dead_letter.body == b"set.aside"
        await dead_letters.delete(if_unused=False, if_empty=False)
        # The inbox exists under this name, and is exclusive to the transport's connection.
        with pytest.raises(Exception, match="RESOURCE_LOCKED"):
            await channel.get_queue(f"{exchange_name}.role.abababab")
    await transport.close()


@pytest.mark.parametrize("subdirectory", ["", "x" * 110], ids=["short path", "long path"])
async def test_socket_path_and_framing_are_pinned(tmp_path_factory, subdirectory):
    directory = tmp_path_factory.mktemp("socket").resolve() / subdirectory
    directory.mkdir(exist_ok=True)
    path = directory / "p.db.sock"
    if len(bytes(path)) > 103:
        digest = hashlib.sha256(bytes(path)).hexdigest()[:32]
        path = Path(f"/tmp/perdure-{os.getuid()}/{digest}.sock")
    server = await backends.serve_hub(Hub(), Settings(db=str(directory / "p.db"), namespace="shop"))
    reader, writer = await asyncio.open_unix_connection(path)
    with closing(writer):
        writer.write(b'\x00\x00\x00\x00\x10["shop", "role"]')
        assert await reader.readexactly(9) == b"\x00\x00\x00\x00\x04shop"
        writer.write(b"\x04\x00\x00\x00\x05roleframe")
        assert await reader.readexactly(10) == b"\x00\x00\x00\x00\x05frame"
    await server.close()
