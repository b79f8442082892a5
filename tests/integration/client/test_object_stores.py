"""Blobs and the archive on moto's S3 server."""

import asyncio
import os
from datetime import timedelta
from random import Random

import fsspec
import pytest

import perdure
from perdure.shared.payloads.blobs import BlobStore
from perdure.shared.storage import object_storage
from perdure.starter.retention.retention_sweeper import RetentionPolicy, RetentionSweeper
from perdure.starter.storage.archive import Archive
from tests.integration.client import app
from tests.support.polling import wait_until
from tests.support.proxy import Proxy
from tests.support.s3_server import S3Server, build_s3_environment
from tests.unit.telemetry.support import find_problems

LARGE_TEXT = Random(0).randbytes(5_000).hex()


@pytest.fixture(scope="module")
def server():
    with S3Server() as started:
        yield started


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    """Every S3 client in the test connects through it."""
    with Proxy(server.url) as started:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in build_s3_environment(started.url).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "cachable", False)
        yield started


@pytest.fixture
def bucket(server, namespace):
    server.create_bucket(namespace)
    return namespace


@pytest.fixture
def s3(server):
    return fsspec.filesystem("s3", endpoint_url=server.url, use_listings_cache=False)


async def run_sweep(client, **policy):
    await RetentionSweeper(client.session, RetentionPolicy(**policy)).sweep_once()


async def test_a_run_with_blobs_is_archived_read_and_deleted(embedded_engine, bucket, s3):
    urls = {"blob_url": f"s3://{bucket}/blobs", "archive_url": f"s3://{bucket}/archive"}
    async with embedded_engine(app, payload_limit=1024, **urls) as client:
        handle = await client.start(app.echo, LARGE_TEXT, id="../a b?雪")
        assert await handle.result() == LARGE_TEXT
        history = await handle.history()
        await run_sweep(client, archive_after_ms=0)
        assert (await handle.describe()).archived
        assert await handle.history() == history
        assert [run.id async for run in client.list(type="echo")] == [handle.id]
        assert await client.run(app.echo, "other", id=handle.id, if_exists="attach") == LARGE_TEXT
        with pytest.raises(perdure.AlreadyStarted):
            await client.start(app.echo, "other", id=handle.id)
        assert {path.split("/")[1] for path in s3.find(bucket)} == {"archive", "blobs"}
        await run_sweep(client, delete_after_ms=0)
        assert s3.find(bucket) == []


async def test_a_blob_stays_until_its_last_reader_releases_it(bucket):
    blobs = BlobStore(f"s3://{bucket}", "default")
    reference = await blobs.put(b"data", "writer", [])
    assert await blobs.get(reference, "reader") == b"data"
    await blobs.release("writer", [reference])
    assert await blobs.get(reference, None) == b"data"
    await blobs.release("reader", [reference, reference])
    with pytest.raises(perdure.PayloadError, match="is missing"):
        await blobs.get(reference, None)


async def test_a_missing_bucket_is_reported_and_not_created(embedded_engine, server, namespace, s3):
    url, message = f"s3://{namespace}/data", f"the bucket '{namespace}' does not exist"
    async with embedded_engine(app, payload_limit=1024, blob_url=url, archive_url=url) as client:
        with pytest.raises(perdure.Unavailable, match=f"PERDURE_BLOB_URL failed: {message}"):
            await client.start(app.echo, LARGE_TEXT)
        with pytest.raises(perdure.Unavailable, match=f"PERDURE_ARCHIVE_URL failed: {message}"):
            await client.start(app.echo, "text", id="may-be-archived")
        await (handle := await client.start(app.echo, "text")).result()
        with pytest.raises(perdure.Unavailable, match=message):
            await run_sweep(client, archive_after_ms=0)
        settings = embedded_engine.settings | {"blob_url": url, "archive_url": url}
        problems = await find_problems(**settings)
        assert all(message in problems[check].message for check in ("blobs", "archive"))
        assert not s3.exists(namespace)

        server.create_bucket(namespace)
        assert (await find_problems(**settings)).keys().isdisjoint({"blobs", "archive"})
        await run_sweep(client, archive_after_ms=0)
        assert (await handle.describe()).archived


def test_a_url_without_a_bucket_is_rejected():
    with pytest.raises(perdure.SettingsError, match="PERDURE_ARCHIVE_URL names no bucket"):
        Archive("s3://", "default")


async def test_starts_with_generated_ids_continue_during_an_archive_outage(
    embedded_engine, bucket, proxy, tmp_path, monkeypatch
):
    settings = {"archive_url": f"s3://{bucket}", "archive_after": timedelta(0)}
    async with embedded_engine(
        app, payload_limit=1024, blob_url=str(tmp_path), **settings
    ) as client:
        proxy.black_hole()
        handle = await client.start(app.echo, "text")
        with monkeypatch.context() as patch:
            patch.setattr(object_storage, "LOOKUP_TIMEOUT_S", 0.5)
            starts = [client.start(app.echo, "text", id=f"id-{number}") for number in range(50)]
            errors = await asyncio.gather(*starts, return_exceptions=True)
        assert {type(error) for error in errors} == {perdure.Unavailable}
        # The lookups still occupy the archive's threads. This needs a thread for its blob.
        assert await client.run(app.echo, LARGE_TEXT) == LARGE_TEXT
        assert not (await handle.describe()).archived

        proxy.restore_connectivity()
        await wait_until(handle.describe, predicate=lambda run: run.archived)
        assert await client.run(app.echo, "text", id="id-0") == "text"
