import asyncio
import contextlib
import gzip
import os
import re
import subprocess
from urllib.parse import quote

import pytest

from perdure.shared.backends import connect_store
from perdure.shared.errors import SettingsError
from perdure.shared.store import Commit, StoreError
from perdure.testing.contracts import StoreContract
from tests.integration.stores import helpers
from tests.support.managed_process import LOOPBACK, find_free_port
from tests.support.polling import wait_until
from tests.support.postgres_server import SUPERUSER, PostgresServer, require_postgres_binary
from tests.support.processes import CHECKOUT
from tests.support.proxy import Proxy
from tests.support.tls_servers import PASSWORD, write_certificate


class TestPostgres(StoreContract):
    @pytest.fixture
    def open_store(self, postgres_url):
        return lambda namespace: connect_store(postgres_url, namespace)


@pytest.fixture(scope="module")
def server():
    """The tests that use it create databases and roles, and restart it."""
    with PostgresServer() as started:
        yield started


@pytest.fixture
def database(server, namespace):
    name = namespace.replace("-", "_")
    server.run_sql(f"CREATE DATABASE {name}")
    return name


@pytest.fixture
def url(server, database):
    return server.url.removesuffix("postgres") + database


@pytest.fixture
async def connect():
    async with contextlib.AsyncExitStack() as cleanup:

        async def connect(url):
            store = await connect_store(url, "default")
            cleanup.push_async_callback(store.close)
            return store

        yield connect


async def test_reads_create_nothing_and_concurrent_writers_create_the_schema_once(
    server, url, connect
):
    reader, *writers = [await connect(url) for _ in range(7)]
    assert await reader.fences(1) == [b""]
    assert await reader.catalog("catalog") == {}
    assert [page async for page in reader.iter_keys()] == []
    assert server.run_sql("SELECT to_regnamespace('perdure')", url) == ""
    swaps = [writer.swap("catalog", "name", None, b"value") for writer in writers]
    assert sum(await asyncio.gather(*swaps)) == 1
    assert await reader.catalog("catalog") == {"name": b"value"}


async def test_a_role_needs_only_to_own_the_schema(server, url, database, connect):
    server.run_sql(f"CREATE ROLE {database} LOGIN")
    store = await connect(url.replace(SUPERUSER, database))
    with pytest.raises(StoreError, match="permission denied for database"):
        await helpers.append_to_shards(store, b"1")
    server.run_sql(f"CREATE SCHEMA perdure AUTHORIZATION {database}", url)
    await helpers.append_to_shards(store, b"1")
    await store.require_durable()


async def test_concurrent_writers_upgrade_schema_version_1_and_keep_its_data(server, url, connect):
    schema = gzip.decompress((CHECKOUT / "tests/formats/postgres-schema-1.sql.gz").read_bytes())
    server.run_sql(f"CREATE SCHEMA perdure; {schema.decode()}", url)
    server.run_sql("INSERT INTO perdure.schema_version VALUES (1)", url)
    server.run_sql("INSERT INTO perdure.fields VALUES ('default', 0, 'table', 'old', 'kept')", url)
    stores = [await connect(url) for _ in range(3)]
    assert await stores[0].tables([(0, "table")]) == [{"old": b"kept"}]
    commits = [Commit(shard, b"", b"1", puts=[("table", "new", b"added")]) for shard in range(3)]
    calls = [store.commit([commit]) for store, commit in zip(stores, commits, strict=True)]
    assert await asyncio.gather(*calls) == [[True]] * 3
    assert await stores[0].tables([(0, "table")]) == [{"old": b"kept", "new": b"added"}]
    assert server.run_sql("SELECT version FROM perdure.schema_version", url) == "2"


async def test_a_newer_schema_is_rejected(server, url, connect):
    await helpers.append_to_shards(await connect(url), b"1")
    server.run_sql("UPDATE perdure.schema_version SET version = version + 1", url)
    with pytest.raises(SettingsError, match="upgrade Perdure"):
        await connect(url)


async def test_a_serializable_default_and_a_publication_fail_no_commit(
    server, url, database, connect
):
    server.run_sql(f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
    server.run_sql(
        "SET client_min_messages = error; CREATE PUBLICATION changes FOR ALL TABLES", url
    )
    await StoreContract().test_exactly_one_concurrent_writer_succeeds(await connect(url))
    assert all(
        await (await connect(url)).commit([Commit(1, b"", b"1", [("a", 0)], [], [("a", "b")])])
    )


@pytest.mark.parametrize("name", ["fsync", "full_page_writes", "synchronous_commit"])
async def test_a_setting_that_is_not_durable_is_rejected(server, connect, name, caplog):
    async def change_setting(value):
        server.run_sql(f"ALTER SYSTEM SET {name} = {value}")
        server.run_sql("SELECT pg_reload_conf()")
        await wait_until(lambda: server.run_sql(f"SHOW {name}") == value)

    await change_setting("off")
    try:
        store = await connect(server.url)
        with pytest.raises(SettingsError, match=f"{name} is off. Set `{name} = on`"):
            await store.require_durable()
        await store.require_durable(accept_data_loss=True)
        assert f"{name} is off" in caplog.text
    finally:
        await change_setting("on")


async def test_an_unlogged_table_is_rejected(server, url, connect):
    await helpers.append_to_shards(store := await connect(url), b"1")
    server.run_sql("ALTER TABLE perdure.logs SET UNLOGGED", url)
    with pytest.raises(SettingsError, match=r"perdure\.logs is unlogged"):
        await store.require_durable()


async def test_commits_survive_a_crash_and_the_store_reconnects(server, url, connect):
    await helpers.append_to_shards(store := await connect(url), b"1")
    server.kill()
    with pytest.raises(StoreError):
        await store.fences(1)
    server.start()
    await helpers.append_to_shards(store, b"2")
    assert await helpers.read_shard_logs(store) == [[b"1", b"2"]] * 8


async def test_a_commit_whose_reply_is_lost_times_out_and_is_not_resent(url, connect):
    with Proxy(url) as proxy:
        store = await connect(f"{proxy.url}?connect_timeout=1")
        await helpers.retry_on_store_error(lambda: helpers.append_to_shards(store, b"1"))
        assert await store.fences(1) == [b"1"]
        proxy.black_hole(replies_only=True)
        with pytest.raises(StoreError, match="timed out"):
            await store.commit([Commit(0, b"1", b"1", appends=[("log", 1, [b"2"])])])
        proxy.restore_connectivity()
        logs = await helpers.retry_on_store_error(lambda: helpers.read_shard_logs(store, 1))
        assert logs == [[b"1", b"2"]]


async def test_a_host_that_does_not_answer_is_skipped(server, connect):
    with Proxy(server.url) as proxy:
        proxy.black_hole()
        url = server.url.replace("@", f"@{LOOPBACK}:{proxy.port},") + "?connect_timeout=3"
        assert await (await connect(url)).fences(1) == [b""]


async def test_a_failover_to_a_synchronous_standby_loses_no_commit(connect):
    with PostgresServer() as primary, PostgresServer(primary) as standby:
        with pytest.raises(StoreError, match="it is a standby"):
            await connect(standby.url)
        url = primary.url.replace("@", f"@{LOOPBACK}:{standby.port},")
        await wait_until(lambda: primary.run_sql("SELECT state FROM pg_stat_replication"))
        with pytest.raises(SettingsError, match="only asynchronous replicas"):
            await (await connect(url)).require_durable()
        await (await connect(f"{url}?durability=sync")).require_durable()
        with pytest.raises(SettingsError, match="must be 'sync', got 'async'"):
            await connect(f"{url}?durability=async")

        await asyncio.to_thread(primary.require_synchronous_standby)
        with pytest.raises(SettingsError, match="synchronous_commit is local"):
            await (await connect(f"{url}?synchronous_commit=local")).require_durable()
        await helpers.append_to_shards(store := await connect(url), b"1")

        standby.pause()
        with pytest.raises(StoreError, match="timed out"):
            await (await connect(f"{primary.url}?connect_timeout=1")).commit(
                [Commit(0, b"1", b"x")]
            )
        assert await store.fences(1) == [b"1"]  # An unconfirmed commit is not visible.
        standby.resume()
        await wait_until(lambda: store.fences(1), predicate=lambda fences: fences == [b"x"])

        standby.run_sql("SELECT pg_promote()")  # The former primary keeps running.
        store = await connect(
            standby.url.replace("@", f"@{LOOPBACK}:{primary.port},") + "?connect_timeout=1"
        )
        await helpers.retry_on_store_error(lambda: helpers.append_to_shards(store, b"2"))
        assert await helpers.read_shard_logs(await connect(standby.url)) == [[b"1", b"2"]] * 8


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("connect_timeout=soon", "connect_timeout in PERDURE_STORE_URL"),
        ("sslmode=always", "invalid option: `sslmode`"),
        ("ssl_mode=require", 'invalid option: unrecognized configuration parameter "ssl_mode"'),
    ],
)
async def test_an_invalid_option_is_rejected(postgres_url, connect, query, message):
    with pytest.raises(SettingsError, match=message):
        await connect(f"{postgres_url}?{query}")


async def test_tls_and_a_password_are_verified(connect, tmp_path):
    server = PostgresServer(ssl="on")
    certificate, key = write_certificate(server.directory)
    key.chmod(0o600)
    os.chown(key, server.directory.stat().st_uid, -1)
    rules = server.directory / "hba.conf"
    rules.write_text(f"host all {SUPERUSER} all trust\nhostssl all shop all scram-sha-256\n")
    server.options |= {"ssl_cert_file": certificate, "ssl_key_file": key, "hba_file": rules}
    with server:
        server.run_sql(f"CREATE ROLE shop LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
        url = server.url.replace(SUPERUSER, f"shop:{quote(PASSWORD, safe='')}")
        url += "?sslmode=verify-full&sslrootcert="
        await helpers.append_to_shards(await connect(f"{url}{certificate}"), b"1")
        with pytest.raises(StoreError, match="password authentication failed"):
            await connect(f"{url}{certificate}".replace("shop:", "shop:wrong"))
        with pytest.raises(StoreError, match="certificate verify failed"):
            await connect(f"{url}{write_certificate(tmp_path)[0]}")
        with pytest.raises(StoreError, match="No such file"):
            await connect(f"{url}{tmp_path}/missing.pem")


async def test_an_unreachable_server_is_named_without_the_password(connect):
    address = f"{LOOPBACK}:{find_free_port()}"
    with pytest.raises(StoreError, match=f"^cannot reach PostgreSQL at {address}") as raised:
        await connect(f"postgresql://user:s3cret@{address}/shop")
    assert "s3cret" not in str(raised.value)


async def test_the_documented_backup_can_be_restored(server, url, connect, tmp_path):
    def run_documented_command(pattern):
        [command] = re.findall(pattern, (CHECKOUT / "docs/stores.md").read_text(), re.MULTILINE)
        path = f"{require_postgres_binary('pg_dump').parent}{os.pathsep}{os.defpath}"
        env = {"PERDURE_STORE_URL": url, "PATH": path}
        subprocess.run(command, shell=True, env=env, cwd=tmp_path, check=True)

    await helpers.append_to_shards(await connect(url), b"1")
    run_documented_command(r"^.*pg_dump .*")
    assert (tmp_path / "backup.dump").stat().st_mode & 0o077 == 0
    server.run_sql("SET client_min_messages = error; DROP SCHEMA perdure CASCADE", url)
    run_documented_command(r"^pg_restore .*")
    await helpers.append_to_shards(store := await connect(url), b"2")
    assert await helpers.read_shard_logs(store) == [[b"1", b"2"]] * 8
