import asyncio
import contextlib
import shutil
import sqlite3
import sys
import threading

import pytest

from perdure.shared.backends import StoreLockedError, StoreMissingError
from perdure.shared.storage.stores import sqlite
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.store import Commit, StoreError
from perdure.testing.contracts import StoreContract
from tests.integration.stores.helpers import append_to_shards, read_shard_logs
from tests.support.managed_process import ManagedProcess
from tests.support.processes import CHECKOUT

OWNER_SCRIPT = """
import asyncio, signal, sys
from perdure.shared.store import Commit
from perdure.shared.storage.stores.sqlite import SqliteStore
store = SqliteStore(sys.argv[1], create=True)
asyncio.run(store.commit([Commit(0, b"", b"fence")]))
print("ready", flush=True)
signal.pause()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#% name.db"


@pytest.fixture
async def locked_store(path):
    store = SqliteStore(path, create=True)
    yield store
    await store.close()


class TestMemory(StoreContract):
    @pytest.fixture
    def open_store(self, monkeypatch):
        monkeypatch.delattr(threading.Thread, "start")

        async def open_store(namespace):
            return SqliteStore(":memory:", namespace)

        yield open_store
        monkeypatch.undo()


class TestFile(StoreContract):
    @pytest.fixture(params=[1e9, 0], ids=["fast disk", "slow disk"])
    def open_store(self, path, request, monkeypatch):
        monkeypatch.setattr(sqlite, "MAX_INLINE_FLUSH_S", request.param)

        async def open_store(namespace):
            return SqliteStore(path, namespace, create=not path.exists())

        return open_store


async def test_one_engine_owns_the_file_until_it_is_killed(path, tmp_path):
    command = [sys.executable, "-c", OWNER_SCRIPT, path]
    with ManagedProcess(command, tmp_path / "log", cwd=CHECKOUT) as process:
        process.wait_for_log("ready")
        (tmp_path / "link").symlink_to(path)
        for name in path, tmp_path / "link":
            with pytest.raises(StoreLockedError, match="another Perdure engine"):
                SqliteStore(name, "another namespace", create=True)
        reader = SqliteStore(path)
        assert await reader.fences(1) == [b"fence"]
        await reader.close()
    for _ in range(2):
        next_owner = SqliteStore(path, create=True)
        assert await next_owner.fences(1) == [b"fence"]
        await next_owner.close()


async def test_every_file_is_private(locked_store, tmp_path):
    await append_to_shards(locked_store, b"secret")
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 4


def test_opening_without_create_creates_no_file(path, tmp_path):
    with pytest.raises(StoreMissingError, match="perdure dev"):
        SqliteStore(path)
    assert not list(tmp_path.iterdir())


def test_an_invalid_path_is_reported(tmp_path):
    with pytest.raises(StoreError, match="is a directory"):
        SqliteStore(tmp_path, create=True)
    with pytest.raises(StoreError, match="No such file or directory"):
        SqliteStore(tmp_path / "absent" / "perdure.db", create=True)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "not a database"),
        ("CREATE TABLE other (x)", "another program's"),
        ("PRAGMA application_id = 0x50524452; PRAGMA user_version = 2", "upgrade Perdure"),
    ],
)
def test_an_unsupported_file_is_rejected_unmodified(path, script, message):
    if script is None:
        path.write_text("some plain text\n" * 100)
    else:
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    before = path.read_bytes()
    for create in True, True, False:
        with pytest.raises(StoreError, match=message):
            SqliteStore(path, create=create)
    assert path.read_bytes() == before


async def test_a_full_disk_fails_every_commit_of_the_batch(locked_store):
    large_commit = Commit(1, b"", b"1", puts=[("table", "name", bytes(1_000_000))])
    locked_store._db.execute("PRAGMA max_page_count = 50")
    with pytest.raises(StoreError, match="disk is full"):
        await locked_store.commit([Commit(0, b"", b"1"), large_commit])
    assert await locked_store.fences(2) == [b"", b""]
    locked_store._db.execute("PRAGMA max_page_count = 50000")
    assert await locked_store.commit([large_commit]) == [True]


async def test_low_disk_space_is_reported(locked_store, path, monkeypatch):
    usage = shutil.disk_usage(path)._replace(free=3 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "only 3 MiB free" in await locked_store.nearly_full()


async def test_a_slow_flush_blocks_reads_but_not_the_event_loop(locked_store, monkeypatch):
    await append_to_shards(locked_store, b"first", shard_count=1)
    monkeypatch.setattr(sqlite, "MAX_INLINE_FLUSH_S", 0)
    unblocked, flush = threading.Event(), locked_store._flush
    monkeypatch.setattr(locked_store, "_flush", lambda: unblocked.wait(60) and flush())
    commit = Commit(0, b"first", b"second", appends=[("log", 1, [b"second"])])
    write_task = asyncio.create_task(locked_store.commit([commit]))
    read_task = asyncio.create_task(read_shard_logs(locked_store, shard_count=1))
    await asyncio.sleep(0)
    write_task.cancel()
    await asyncio.wait([write_task])
    await asyncio.wait([read_task], timeout=0.05)
    assert not read_task.done()
    unblocked.set()
    assert await read_task == [[b"first", b"second"]]
