"""The start-up checks, on local servers with the restrictions that the providers document."""

import contextlib
import re

import pytest

from perdure.shared.errors import SettingsError
from perdure.shared.store import Commit
from tests.integration.stores.helpers import append_to_shards, read_shard_logs
from tests.support.managed_process import find_free_port
from tests.support.polling import wait_until_sync
from tests.support.proxy import Proxy
from tests.support.replicated import RedisReplicas, execute_command
from tests.support.servers import RedisServer

AMAZON_OPTIONS = {"appendonly": "no", "maxmemory_policy": "volatile-lru"}


@contextlib.contextmanager
def emulate_service(server, os_name):
    """Yields the URL of a proxy that changes `os` in `INFO`. Denies `CONFIG` and `ACL`."""

    def replace_os(reply):
        replacement = f"\nos:{os_name}\r\n".encode()
        pattern = rb"\nos:.*\narch_bits:.*\nmonotonic_clock:[^\r]*"
        return re.sub(pattern, lambda match: replacement.ljust(len(match[0]), b"#"), reply)

    with Proxy(server.url, replace_os) as proxy:
        execute_command(server, "CONFIG SET", "cluster-announce-port", proxy.port)
        execute_command(server, "ACL SETUSER default -config -acl")
        yield proxy.url


async def test_memorydb_needs_no_append_only_file_and_no_replica(connect, caplog):
    with (
        RedisReplicas(**AMAZON_OPTIONS) as replicas,
        emulate_service(replicas.masters[0], "Amazon MemoryDB") as url,
    ):
        store = await connect(url)
        await store.require_durable()
        await append_to_shards(store, b"first")
        replicas.nodes[-1].kill()
        await append_to_shards(store, b"second")
        assert await read_shard_logs(store) == [[b"first", b"second"]] * 8
    assert not caplog.text


async def test_memorydb_with_an_evicting_policy_is_rejected(connect):
    with (
        RedisServer(appendonly="no", maxmemory_policy="allkeys-lru") as server,
        emulate_service(server, "Amazon MemoryDB") as url,
        pytest.raises(SettingsError, match=r"work: maxmemory-policy is allkeys-lru\. Set"),
    ):
        await (await connect(f"{url}?durability=sync")).require_durable()


async def test_elasticache_needs_cluster_mode_and_synchronous_durability(connect):
    message = "only in cluster mode with `--durability sync`"
    with (
        RedisServer(**AMAZON_OPTIONS) as server,
        emulate_service(server, "Amazon ElastiCache") as url,
        pytest.raises(SettingsError, match=message),
    ):
        await (await connect(f"{url}?durability=sync")).require_durable()
    with (
        RedisServer(cluster_enabled="yes", cluster_port=find_free_port(), **AMAZON_OPTIONS) as node,
        emulate_service(node, "Amazon ElastiCache") as url,
    ):
        execute_command(node, "CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_until_sync(lambda: execute_command(node, "CLUSTER INFO")["cluster_state"] == "ok")
        with pytest.raises(SettingsError, match=message):
            await (await connect(url)).require_durable()
        store = await connect(f"{url}?durability=sync")
        await store.require_durable()
        await append_to_shards(store, b"entry")


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({"rename_command": 'CONFIG ""'}, "appendfsync, no-appendfsync-on-rewrite"),
        ({"user default": "on nopass ~* +@all -config"}, "appendfsync, no-appendfsync-on-rewrite"),
        ({"user default": "on nopass ~* +@all -acl"}, "its default user's ACL"),
    ],
)
async def test_hidden_settings_must_be_confirmed(connect, caplog, options, hidden):
    with RedisServer(**options) as server:
        with pytest.raises(SettingsError, match=f"does not reveal {hidden}.*`durability=sync`"):
            await (await connect(server.url)).require_durable()
        await (await connect(f"{server.url}?durability=sync")).require_durable()
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"appendonly": "no", "rename_command": 'CONFIG ""'}, "appendonly is no"),
        ({"appendfsync": "everysec"}, "appendfsync is everysec"),
        ({"rename_command": 'INFO ""'}, "rejects INFO, so its replicas are unknown"),
    ],
)
async def test_a_confirmation_does_not_override_a_visible_risk(connect, options, message):
    with RedisServer(**options) as server, pytest.raises(SettingsError, match=message):
        await (await connect(f"{server.url}?durability=sync")).require_durable()


async def test_a_volatile_policy_evicts_nothing(connect):
    with RedisServer(maxmemory="4mb", maxmemory_policy="volatile-lru") as server:
        store = await connect(server.url)
        await store.require_durable()
        await append_to_shards(store, b"first")
        await store.commit([Commit(9, b"", b"1", appends=[("big", 0, [bytes(100_000)] * 100)])])
        await append_to_shards(store, b"second")
        assert await store.nearly_full()
        assert await read_shard_logs(store) == [[b"first", b"second"]] * 8
        assert execute_command(server, "INFO", "keyspace")["db0"]["expires"] == 0


async def test_scripts_declare_every_key_that_they_access(connect):
    changes = {
        "drops": [("dropped", 0)],
        "appends": [("log", 0, [b"entry"])],
        "removes": [("removed", "name")],
        "puts": [("table", "name", b"value")],
        "index_removes": [("unindexed", b"entry")],
        "index_adds": [("index", b"entry")],
    }
    with RedisServer() as server, server.create_client() as client, client.monitor() as monitor:
        store = await connect(server.url)
        await store.commit([Commit(shard, b"", b"1", **changes) for shard in (0, 1)])
        await store.swap("catalog", "name", None, b"value")
        execute_command(server, "ECHO", "end")
        accessed, declared = set(), set()
        while (entry := monitor.next_command())["command"] != "ECHO end":
            if entry["client_type"] == "lua":
                accessed.add(entry["command"].split()[1])
            elif entry["command"].startswith("EVAL"):
                key_count, *arguments = re.search(r" \d+ perdure:.*", entry["command"])[0].split()
                declared.update(arguments[: int(key_count)])
    assert len(accessed) == 15
    assert accessed <= declared
