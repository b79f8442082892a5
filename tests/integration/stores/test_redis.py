import asyncio
import contextlib
import json
import re
import traceback
from urllib.parse import quote

import pytest

from perdure.shared.errors import SettingsError
from perdure.shared.storage.stores.redis import RedisStore
from perdure.shared.store import Commit, StoreError
from perdure.testing.contracts import StoreContract
from tests.integration.stores import helpers
from tests.integration.stores.helpers import append_to_shards, read_shard_logs, retry_on_store_error
from tests.support import server_binaries
from tests.support.polling import wait_until
from tests.support.proxy import Proxy
from tests.support.replicated import RedisReplicas
from tests.support.servers import RedisServer
from tests.support.tls_servers import PASSWORD, SecureRedisServer


class TestRedis(StoreContract):
    @pytest.fixture
    def open_store(self, redis_url):
        return lambda namespace: RedisStore.connect(redis_url, namespace)


@pytest.mark.skipif(not server_binaries.find_binary("redis-cli"), reason="needs redis-cli")
async def test_the_documented_command_prints_a_history(connect, redis_url, namespace):
    events = await helpers.write_run(await connect(redis_url), "order-1001")
    output = helpers.run_documented_command(f"--raw -u {redis_url}", namespace)
    assert json.loads(output) == events


async def test_commits_survive_a_kill_and_the_store_reconnects(connect):
    with RedisServer() as server:
        store = await connect(server.url)
        await append_to_shards(store, b"before")
        server.kill()
        with pytest.raises(StoreError, match=str(server.port)):
            await store.fences(1)
        server.start()
        await retry_on_store_error(lambda: append_to_shards(store, b"after"))
        assert await read_shard_logs(store) == [[b"before", b"after"]] * 8


@pytest.mark.parametrize("fault", ["disconnect", "timeout"])
async def test_a_commit_whose_reply_is_lost_is_not_sent_again(connect, fault):
    with (
        RedisServer() as server,
        Proxy(server.url) as proxy,
        server.create_client() as direct_client,
    ):
        store = await connect(f"{proxy.url}?wait_replicas=0&socket_timeout=1")
        proxy.black_hole(replies_only=True)
        commit_task = asyncio.create_task(store.commit([Commit(0, b"", b"1")]))
        await wait_until(direct_client.dbsize, "the commit to arrive")
        if fault == "disconnect":
            proxy.drop_connections()
            proxy.restore_connectivity()
        with pytest.raises(StoreError):
            await commit_task
        proxy.restore_connectivity()
        assert await retry_on_store_error(lambda: store.fences(1)) == [b"1"]
        assert direct_client.info("commandstats")["cmdstat_eval"]["calls"] == 1


async def test_the_reply_to_a_cancelled_read_is_discarded(connect, redis_url):
    with Proxy(redis_url) as proxy:
        store = await connect(proxy.url)
        await store.commit([Commit(0, b"", b"1", puts=[("table", "name", b"value")])])
        proxy.black_hole(replies_only=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(store.fences(1), 0.05)
        proxy.restore_connectivity()
        assert await store.fields([(0, "table", "name")]) == [b"value"]


async def test_a_full_server_is_reported_and_still_commits(connect):
    with RedisServer(maxmemory="8mb") as server, server.create_client() as direct_client:
        store = await connect(server.url)
        assert await store.nearly_full() is None
        await store.commit([Commit(9, b"", b"1", appends=[("big", 0, [bytes(100_000)] * 100)])])
        with pytest.raises(Exception, match="maxmemory"):
            direct_client.set("anything", "else")
        assert "of its maxmemory" in await store.nearly_full()
        await append_to_shards(store, b"an open run")
        assert await store.swap("catalog", "name", None, b"value")
        await store.commit([Commit(9, b"1", b"2", drops=[("big", 100)])])
        await wait_until(store.nearly_full, predicate=lambda reason: reason is None)


@pytest.mark.parametrize(
    ("name", "unsafe", "safe"),
    [
        ("appendonly", "no", "yes"),
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
        ("maxmemory-policy", "allkeys-lru", "noeviction"),
    ],
)
async def test_an_unsafe_setting_is_rejected(connect, caplog, name, unsafe, safe):
    with RedisServer(**{name: unsafe}) as server, server.create_client() as direct_client:
        store = await connect(server.url)
        with pytest.raises(SettingsError, match=f"`{name} {safe}`.*PERDURE_ACCEPT_DATA_LOSS"):
            await store.require_durable()
        await store.require_durable(accept_data_loss=True)
        assert f"{name} is {unsafe}" in caplog.text
        caplog.clear()
        direct_client.config_set(name, safe)
        await store.require_durable()
        assert not caplog.text


async def test_the_documented_acl_is_sufficient(connect, caplog):
    [rules] = re.findall(r"^user perdure (.*)", helpers.DURABILITY_PAGE, re.MULTILINE)
    with RedisReplicas(**{"user perdure": rules}) as replicas:
        [server] = replicas.masters
        store = await connect(server.url.replace("//", "//perdure:password@"))
        await store.require_durable()
        await append_to_shards(store, b"entry")
        with server.create_client() as direct_client:
            assert direct_client.acl_log() == []
        strict_store = await connect(
            server.url.replace("//", "//perdure:password@") + "?wait_replicas=3"
        )
        with helpers.shorten_replica_timeout(), pytest.raises(StoreError, match="of 3 replicas"):
            await strict_store.swap("catalog", "name", None, b"value")
    assert not caplog.text


async def test_tls_and_credentials(connect, caplog):
    caplog.set_level("DEBUG")
    with SecureRedisServer() as server:
        store = await connect(server.url)
        await append_to_shards(store, b"entry")
        assert await read_shard_logs(store) == [[b"entry"]] * 8
        for url, message in [
            (server.url.replace("s3cret", "s3cret-wrong"), "invalid username-password"),
            (server.url.partition("?")[0], "certificate verify failed"),
            (server.url + "-absent", "No such file"),
            (server.url.replace(quote(PASSWORD, safe=""), PASSWORD), "percent-encode"),
        ]:
            with pytest.raises((StoreError, SettingsError), match=message) as raised:
                await connect(url)
            assert "s3cret" not in "".join(traceback.format_exception(raised.value, limit=0))
    assert "s3cret" not in caplog.text


async def test_a_default_user_without_write_permission_is_rejected(connect):
    with SecureRedisServer() as server:
        store = await connect(server.url)
        await store.require_durable()
        await append_to_shards(store, b"entry")
        server.restart()
        assert await read_shard_logs(await connect(server.url)) == [[b"entry"]] * 8
        with server.create_client() as direct_client:
            direct_client.execute_command("ACL SETUSER default reset")
        with pytest.raises(SettingsError, match=re.escape("`user default off ~* +@all`")):
            await (await connect(server.url)).require_durable()
