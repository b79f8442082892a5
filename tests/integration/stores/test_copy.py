import contextlib
import itertools
from random import Random

import pytest

import perdure
from perdure.coordinator.cluster.shard import Fence, encode_fence
from perdure.engine.store_copy import CopyError, copy_namespace
from perdure.shared.backends import connect_store
from perdure.shared.config.settings import Settings
from perdure.shared.storage.store_reader import read_store_metadata
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.store import Commit, Scan
from tests.support.servers import RedisServer

STORE_NAMES = ["file", "redis", "postgres"]
SHARD_COUNT = 3
LOG = [b"%d" % number for number in range(700)] + [Random(0).randbytes(100_000), b""]
INDEX = sorted(LOG[:700])
TABLE = {"": b"", "a\0": b"\xff", "雪": b"value"}


class InterruptedCopyError(Exception):
    pass


@pytest.fixture
def locations(tmp_path, redis_url, postgres_url):
    return {"file": str(tmp_path / "a.db"), "redis": redis_url, "postgres": postgres_url}


@pytest.fixture
def open_store(namespace):
    @contextlib.asynccontextmanager
    async def open_store(location):
        is_url = "://" in location
        store = (
            await connect_store(location, namespace)
            if is_url
            else SqliteStore(location, namespace, create=True)
        )
        try:
            yield store
        finally:
            await store.close()

    return open_store


@pytest.fixture
def run_copy(namespace):
    def run_copy(source, destination, report_progress=lambda *_: None, **settings):
        settings = Settings(namespace=namespace, **settings)
        return copy_namespace(source, destination, settings, report_progress)

    return run_copy


@pytest.fixture
def populate_store(open_store):
    """Writes keys that no part of the engine knows. The last shard stays unwritten."""

    async def populate_store(location):
        async with open_store(location) as store:
            await read_store_metadata(store, SHARD_COUNT)
            await store.swap("future-catalog", "name", None, b"value")
            changes = {
                "appends": [("log", 0, LOG)],
                "puts": [("table", *field) for field in TABLE.items()],
                "index_adds": [("index", entry) for entry in INDEX],
            }
            await store.commit(
                [Commit(shard, b"", encode_free_fence(1), **changes) for shard in (0, 1)]
            )

    return populate_store


def encode_free_fence(serial):
    return encode_fence(Fence(serial=serial))


@pytest.fixture
def read_contents(open_store):
    async def read_contents(location):
        async with open_store(location) as store:
            shards = range(SHARD_COUNT)
            return {
                "keys": {key async for page in store.iter_keys() for key in page},
                "fences": await store.fences(SHARD_COUNT),
                "logs": await store.logs([(shard, "log", 0, 9_999) for shard in shards]),
                "tables": await store.tables([(shard, "table") for shard in shards]),
                "indexes": await store.scan([Scan(shard, "index", 9_999) for shard in shards]),
                "catalog": [await store.catalog(key) for key in ("layout", "future-catalog")],
            }

    return read_contents


def interrupt_in_phase(interrupted_phase):
    def report_progress(phase, key_count, total):
        if phase == interrupted_phase and key_count:
            raise InterruptedCopyError

    return report_progress


@pytest.mark.parametrize(("source", "destination"), [*itertools.permutations(STORE_NAMES, 2)])
async def test_every_key_is_copied_and_a_repeat_writes_nothing(
    source, destination, locations, populate_store, read_contents, run_copy
):
    source, destination = locations[source], locations[destination]
    await populate_store(source)
    expected = await read_contents(source)
    assert expected["logs"] == [LOG, LOG, []]
    first, second = await run_copy(source, destination), await run_copy(source, destination)
    assert (first.verified_key_count, first.written_key_count) == (7, 7)
    assert (second.verified_key_count, second.written_key_count) == (7, 0)
    assert await read_contents(destination) == expected == await read_contents(source)


async def test_a_source_with_uncommitted_events_is_rejected(
    tmp_path, populate_store, open_store, run_copy
):
    await populate_store(source := str(tmp_path / "a.db"))
    async with open_store(source) as store:
        await store.commit([Commit(2, b"", encode_free_fence(1), puts=[("ahead", "log", b"3")])])
    with pytest.raises(CopyError, match="interrupted large commit"):
        await run_copy(source, str(tmp_path / "b.db"))


async def test_a_copy_can_be_repeated_after_an_interruption_at_any_write(
    postgres_url, tmp_path, populate_store, read_contents, run_copy, monkeypatch
):
    await populate_store(postgres_url)
    original_write = SqliteStore._write

    def write_or_interrupt(store, write):
        if next(countdown) == 0:
            raise InterruptedCopyError
        return original_write(store, write)

    monkeypatch.setattr(SqliteStore, "_write", write_or_interrupt)
    for write_count in itertools.count():
        countdown, path = itertools.count(write_count, -1), str(tmp_path / f"{write_count}.db")
        with contextlib.suppress(InterruptedCopyError):
            await run_copy(postgres_url, path)
            break
        await run_copy(postgres_url, path)
        assert await read_contents(path) == await read_contents(postgres_url)
    assert write_count > 5


@pytest.mark.parametrize("destination", ["redis", "postgres"])
async def test_a_repeat_applies_the_changes_to_the_source_since_the_interruption(
    destination, locations, populate_store, read_contents, run_copy, open_store
):
    source, destination = locations["file"], locations[destination]
    await populate_store(source)
    with pytest.raises(InterruptedCopyError):
        await run_copy(source, destination, interrupt_in_phase("verifying"))
    async with open_store(source) as store:
        await store.swap("future-catalog", "name", b"value", None)
        commit = Commit(0, encode_free_fence(1), encode_free_fence(2), drops=[("log", len(LOG))])
        commit.removes.append(("table", ""))
        commit.index_removes.append(("index", INDEX[500]))
        assert await store.commit([commit]) == [True]
    assert (await run_copy(source, destination)).written_key_count == 2
    assert await read_contents(destination) == await read_contents(source)


async def test_an_unfinished_copy_is_rejected_by_engines_and_by_other_sources(
    locations, populate_store, run_copy, namespace
):
    await populate_store(locations["redis"])
    await populate_store(locations["postgres"])
    with pytest.raises(InterruptedCopyError):
        await run_copy(locations["redis"], locations["file"], interrupt_in_phase("copying"))
    with pytest.raises(perdure.SettingsError, match="unfinished copy of redis://"):
        async with perdure.embedded(Approval, db=locations["file"], namespace=namespace):
            pass
    with pytest.raises(CopyError, match="unfinished copy of another source, redis://"):
        await run_copy(locations["postgres"], locations["file"])


async def test_verification_detects_a_lost_write(locations, populate_store, run_copy, monkeypatch):
    await populate_store(locations["postgres"])
    original_commit = SqliteStore.commit

    def commit_without_last_index_entry(store, commits):
        for commit in commits:
            commit.index_adds = [row for row in commit.index_adds if row[1] != INDEX[-1]]
        return original_commit(store, commits)

    monkeypatch.setattr(SqliteStore, "commit", commit_without_last_index_entry)
    with pytest.raises(CopyError, match="the index 'index' differs"):
        await run_copy(locations["postgres"], locations["file"])


async def test_a_commit_to_the_source_during_the_copy_fails_it(
    locations, populate_store, run_copy, open_store, monkeypatch
):
    await populate_store(locations["postgres"])

    async def renew_source_lease(_):
        async with open_store(locations["postgres"]) as store:
            await store.commit([Commit(0, encode_free_fence(1), encode_free_fence(2))])

    monkeypatch.setattr(SqliteStore, "nearly_full", renew_source_lease)
    with pytest.raises(CopyError, match="a coordinator used SOURCE during the copy"):
        await run_copy(locations["postgres"], locations["file"])


async def test_a_destination_that_is_not_durable_or_is_full_is_rejected(
    locations, populate_store, run_copy
):
    await populate_store(locations["file"])
    with RedisServer(appendonly="no") as server, server.create_client() as client:
        with pytest.raises(perdure.SettingsError, match="appendonly"):
            await run_copy(locations["file"], server.url)
        client.config_set("maxmemory", 1)
        with pytest.raises(CopyError, match="DESTINATION is full"):
            await run_copy(locations["file"], server.url, accept_data_loss=True)


async def test_an_open_run_moves_from_a_file_to_the_services(
    embedded_engine, services_engine, processes, redis_url, namespace, run_copy
):
    path = embedded_engine.settings["db"]
    async with embedded_engine(Approval, namespace=namespace) as client:
        await client.start(Approval, id="approval")
        with pytest.raises(CopyError, match="SOURCE is in use"):
            await run_copy(path, redis_url)
    roles = processes.start_services("tests.integration.client.app")  # They store no run.
    for role in roles:
        role.wait_for_log("is ready in namespace")
    with pytest.raises(CopyError, match="DESTINATION is in use by a coordinator"):
        await run_copy(path, redis_url)
    assert [role.stop() for role in reversed(roles)] == [0, 0, 0]
    await run_copy(path, redis_url)
    async with services_engine(Approval) as client:
        with pytest.raises(CopyError, match="SOURCE is in use by a coordinator"):
            await run_copy(redis_url, f"{path}.copy")
        await client.handle("approval").signal(Approval.approve)
        assert await client.handle("approval").result() == "approved"
    with pytest.raises(CopyError, match="DESTINATION has other data"):
        await run_copy(path, redis_url)
    async with services_engine(Approval) as client:
        assert (await client.handle("approval").describe()).status == "completed"


@perdure.workflow.define
class Approval:
    is_approved = False

    async def run(self) -> str:
        await perdure.workflow.wait_until(lambda: self.is_approved)
        return "approved"

    @perdure.workflow.signal
    def approve(self) -> None:
        self.is_approved = True
