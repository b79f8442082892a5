import asyncio
import subprocess
import sys
from compression import zstd
from pathlib import Path

import pytest

import perdure
from perdure.shared.protocol import streams
from perdure.starter.retention.deletion import archive_run
from tests.integration.streams import app
from tests.integration.streams.support import read_items, read_values, take_values

SCRIPTS = [["discarded", "raise"], [f"secret {index:2000}" for index in range(3)]]
EXPECTED = SCRIPTS[1]


class ReversingCodec:
    def encode(self, data):
        return data[::-1]

    decode = encode


class FailingCodec(ReversingCodec):
    def encode(self, data):
        if data == b'"rejected"':
            raise ValueError("cannot encode")
        return data[::-1]


async def list_stream_keys(client):
    pages = client.reader.store.iter_keys()
    return [key async for page in pages for key in page if "stream:" in key.key]


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store_settings(request, tmp_path, namespace):
    if request.param == "sqlite":
        return {"db": str(tmp_path / "perdure.db")}
    store_url, amqp_url = map(request.getfixturevalue, (f"{request.param}_url", "amqp_url"))
    return {"store_url": store_url, "amqp_url": amqp_url, "namespace": namespace}


async def test_streams_are_encoded_archived_and_deleted_with_their_run(store_settings, tmp_path):
    open_engine = perdure.embedded if "db" in store_settings else perdure.run_node
    files = tmp_path / "files"
    settings = {"archive_url": str(files / "archive"), "blob_url": str(files / "blobs")}
    settings |= {"codec": f"{__name__}:ReversingCodec", "payload_limit": 1_024}
    async with open_engine(app, **store_settings, **settings) as client:
        handle = await client.start(app.run_scripts, "", [SCRIPTS], id="a\0:{b}")
        await handle.result()
        items = await read_items(handle)
        assert [item.value for item in items] == EXPECTED
        keys = await list_stream_keys(client)
        assert len(keys) == 2
        logs = await client.reader.store.logs([(key.shard, key.key, 0, 100) for key in keys])
        stored = [entry for log in logs for entry in log] + [
            p.read_bytes() for p in list_files(files)
        ]
        stored += [
            zstd.decompress(log[-1])
            for log, key in zip(logs, keys, strict=True)
            if key.key.startswith("stream:")
        ]
        assert not any(b"secret" in data or b"discarded" in data for data in stored)

        await archive_run(client.session, await client.reader.get_run(handle.id))
        assert await list_stream_keys(client) == []
        assert await read_items(client.handle(handle.id)) == items
        assert await read_items(handle, after=items[1].cursor) == items[2:]

        await handle.delete()
        assert list_files(files) == []


async def test_reader_continues_in_the_archive_and_across_archived_runs(embedded_engine, tmp_path):
    values = [f"{index:600000}" for index in range(8)]
    async with embedded_engine(app, archive_url=str(tmp_path / "archive")) as client:
        handle, chain = await client.start(app.Echo), await client.start(app.count_down, 1)
        for value in values:
            await handle.update(app.Echo.write, "tokens", [value])
        await handle.signal(app.Echo.close)
        await asyncio.gather(handle.result(), chain.result())
        items, chain_items = handle.read_stream("tokens"), await read_items(chain)
        first = await anext(items)
        for id in handle.id, chain.id:
            for run in await client.session.run_repository.list_runs(id):
                await archive_run(client.session, run)
        assert [first.value] + [item.value async for item in items] == values
        assert await read_items(client.handle(chain.id)) == chain_items


async def test_copy_keeps_streams_and_their_cursors(embedded_engine, tmp_path):
    async with embedded_engine(app) as client:
        handle = await client.start(app.run_scripts, "", [SCRIPTS], id="copied")
        await handle.result()
        [first, *_] = await read_items(handle)
    paths = embedded_engine.settings["db"], str(tmp_path / "copy.db")
    await asyncio.to_thread(
        subprocess.check_call, [sys.executable, "-m", "perdure", "copy", *paths]
    )
    async with perdure.connect(db=paths[1]) as client:
        assert await read_values(client.handle("copied"), after=first.cursor) == EXPECTED[1:]


async def test_item_that_the_codec_rejects_fails_its_activity(embedded_engine):
    async with embedded_engine(app, codec=f"{__name__}:FailingCodec") as client:
        with pytest.raises(perdure.WorkflowFailed, match="rejected a stream item"):
            await client.run(app.write_values, "write_async", ["rejected"])


async def test_a_large_batch_is_stored_compressed(embedded_engine):
    @perdure.workflow.define
    async def write_document() -> None:
        perdure.workflow.write_stream("document", "word " * 100_000)

    async with embedded_engine(write_document) as client:
        await (handle := await client.start(write_document)).result()
        assert [item.value async for item in handle.read_stream("document")] == ["word " * 100_000]
    assert Path(embedded_engine.settings["db"]).stat().st_size < 250_000


async def test_single_items_of_an_open_run_are_stored_compressed(embedded_engine):
    values = [{"text": f"word {index}", "metadata": "x" * 150} for index in range(600)]
    async with embedded_engine(app) as client:
        handle = await client.start(app.Echo)
        for value in values:
            await handle.update(app.Echo.write, "tokens", [value])
        assert await take_values(handle.read_stream("tokens"), len(values)) == values
        ranges = [(key.shard, key.key, 0, 600) for key in await list_stream_keys(client)]
        blocks, tail = await client.reader.store.logs(ranges)
        assert len(tail) == 600 % streams.MAX_BLOCK_ENTRIES
        assert sum(map(len, blocks)) < 10 * len(blocks)


async def test_cursors_are_exact_in_blocks_and_in_the_tail(store_settings, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BLOCK_ENTRIES", 3)
    open_engine = perdure.embedded if "db" in store_settings else perdure.run_node
    async with open_engine(app, **store_settings) as client:
        handle = await client.start(app.Echo)
        live_items = handle.read_stream("tokens")
        cursors = []
        for value in range(8):
            await handle.update(app.Echo.write, "tokens", [value])
            cursors.append((await anext(live_items)).cursor)
        # Each reader has read the record of the open run, whose tail is then packed.
        readers = [handle.read_stream("tokens", after=cursor) for cursor in cursors[:-1]]
        assert [(await anext(reader)).value for reader in readers] == list(range(1, 8))
        await handle.update(app.Echo.write, "tokens", [8])
        await handle.update(app.Echo.write, "tokens", [9])
        await handle.signal(app.Echo.close)
        await handle.result()
        for index, reader in enumerate([*readers, live_items]):
            assert [item.value async for item in reader] == list(range(min(index + 2, 8), 10))
            assert await read_values(handle, after=cursors[index]) == list(range(index + 1, 10))
        assert len(await list_stream_keys(client)) == 1
