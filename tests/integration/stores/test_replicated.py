"""Redis with replicas: a master with two replicas, a Cluster, and Sentinels."""

import asyncio
import json
import re
import uuid
from random import Random

import pytest
from redis.crc import key_slot

from perdure.shared.errors import SettingsError
from perdure.shared.storage.stores.redis import RedisStore
from perdure.shared.store import Commit, StoreError
from perdure.testing.contracts import StoreContract
from tests.integration.search.test_indexes import assert_searches_agree
from tests.integration.stores import helpers
from tests.integration.stores.helpers import append_to_shards, read_shard_logs, retry_on_store_error
from tests.support.managed_process import LOOPBACK, find_free_port
from tests.support.polling import wait_until
from tests.support.proxy import Proxy
from tests.support.replicated import (
    RedisCluster,
    RedisReplicas,
    RedisSentinels,
    execute_command,
    have_replicas_caught_up,
)
from tests.unit.telemetry.support import find_problems


@pytest.fixture
def nodes():
    """A master and its two replicas."""
    with RedisReplicas() as replicas:
        yield replicas.nodes


def build_unused_amqp_url():
    return f"amqp://{LOOPBACK}:{find_free_port()}"


def start_forget_replica(processes, redis_url, replica):
    env = {"PERDURE_REDIS_URL": redis_url, "PERDURE_AMQP_URL": build_unused_amqp_url()}
    return processes.start("forget-replica", replica.address, **env)


async def wait_for_missing_replica(store, replica):
    """Waits until reads fail with an error that names `replica`. Asserts that writes fail too."""
    expected = f"missing: {replica.address}. To resume"

    async def read_error():
        try:
            await store.fences(1)
        except StoreError as error:
            return str(error)
        return ""

    await wait_until(read_error, predicate=lambda message: expected in message)
    with helpers.shorten_replica_timeout(), pytest.raises(StoreError, match="replicas confirmed"):
        await store.commit([Commit(99, b"", b"unconfirmed")])


async def test_a_replica_is_required_until_it_is_forgotten(connect, nodes, processes):
    master, _, replica = nodes
    store = await connect(master.url)
    await append_to_shards(store, b"first")
    replica.process.pause()
    with pytest.raises(StoreError, match=f"only 1 of 2 replicas .* missing: {replica.address}\\."):
        await store.commit([Commit(99, b"", b"unconfirmed")])
    replica.kill()
    master.restart()
    await wait_until(lambda: have_replicas_caught_up(master, 1))
    other_store = await RedisStore.connect(master.url, "another namespace")
    await wait_for_missing_replica(other_store, replica)
    await other_store.close()
    assert execute_command(master, "HEXISTS", "perdure:{catalog}:#replicas", "replicas")
    problems = await find_problems(redis_url=master.url, amqp_url=build_unused_amqp_url())
    assert f"forget-replica {replica.address}`" in problems["replicas"].fix

    rejected = start_forget_replica(processes, master.url, nodes[1])
    assert rejected.wait() == 1
    assert f"the missing replicas are: {replica.address}" in rejected.log
    accepted = start_forget_replica(processes, master.url, replica)
    assert accepted.wait() == 0
    assert "the required replica count is now 1" in accepted.log
    await retry_on_store_error(lambda: append_to_shards(store, b"second"))

    replica.start()
    await wait_until(lambda: have_replicas_caught_up(master, 2))
    await append_to_shards(store, b"third")
    replica.kill()
    await wait_for_missing_replica(store, replica)


async def test_a_read_waits_until_every_replica_has_its_data(connect, nodes):
    master, _, replica = nodes
    writer, reader = await connect(master.url), await connect(master.url)
    await append_to_shards(writer, b"first")
    execute_command(master, "SET", "a key of another application", "x" * 100)
    assert await read_shard_logs(reader) == [[b"first"]] * 8
    replica.process.pause()
    with helpers.shorten_replica_timeout():
        with pytest.raises(StoreError, match="replicas confirmed"):
            await writer.commit([Commit(99, b"", b"unconfirmed")])
        with pytest.raises(StoreError, match=f"only 1 of 2 .* missing: {replica.address}\\."):
            await reader.fences(100)
    replica.process.resume()
    assert (await retry_on_store_error(lambda: reader.fences(100)))[99] == b"unconfirmed"


async def test_a_replaced_master_is_neither_written_nor_read(connect, nodes):
    master, successor, replica = nodes
    store = await connect(master.url)
    await append_to_shards(store, b"before")
    execute_command(successor, "REPLICAOF", "NO", "ONE")
    await wait_for_missing_replica(store, successor)
    new_store = await connect(successor.url)
    await wait_for_missing_replica(new_store, replica)
    execute_command(replica, "REPLICAOF", LOOPBACK, successor.port)
    await retry_on_store_error(lambda: append_to_shards(new_store, b"after"))
    assert await read_shard_logs(new_store) == [[b"before", b"after"]] * 8


async def test_connections_follow_a_host_name_after_a_failover(connect):
    with RedisReplicas() as replicas, Proxy(replicas.masters[0].url) as host_name:
        writer, reader = await connect(host_name.url), await connect(host_name.url)
        await append_to_shards(writer, b"before")
        await asyncio.gather(*(read_shard_logs(store) for store in [writer, reader] * 8))
        old_master = replicas.request_failover()
        host_name.set_target(replicas.masters[0].url)
        replicas.wait_for_demotion(old_master)
        assert await writer.swap("catalog", "name", None, b"value")
        await append_to_shards(writer, b"after")
        assert await read_shard_logs(reader) == [[b"before", b"after"]] * 8
        with pytest.raises(StoreError, match="is a replica; expected a master"):
            await connect(old_master.url)
        problems = await find_problems(redis_url=old_master.url, amqp_url=build_unused_amqp_url())
        assert problems["redis"].message == f"Redis at {old_master.address} is a replica"


async def test_a_promoted_replica_must_be_durable_too(connect):
    with RedisReplicas() as replicas, Proxy(replicas.masters[0].url) as host_name:
        store = await connect(host_name.url)
        await store.require_durable()
        await append_to_shards(store, b"before")
        for replica in replicas.nodes[1:]:
            execute_command(replica, "CONFIG SET", "appendfsync", "everysec")
        replicas.wait_for_demotion(replicas.request_failover())
        [master] = replicas.masters
        host_name.set_target(master.url)
        with pytest.raises(StoreError, match="appendfsync is everysec"):
            await store.commit([Commit(99, b"", b"1")])
        execute_command(master, "CONFIG SET", "appendfsync", "always")
        await append_to_shards(store, b"after")


async def test_wait_replicas_overrides_the_required_count(connect, nodes, caplog):
    master, _, replica = nodes
    await append_to_shards(await connect(master.url), b"first")
    store = await connect(f"{master.url}?wait_replicas=1")
    await store.require_durable()
    assert "wait_replicas is 1, and its replica count is 2" in caplog.text
    replica.kill()
    await append_to_shards(store, b"second")
    assert await read_shard_logs(store) == [[b"first", b"second"]] * 8


async def assert_failover_loses_no_write(store, request_failover):
    """Writes continuously until the promoted master has acknowledged a write to every shard."""
    acknowledged = set()

    async def write_entry():
        name = uuid.uuid4().hex
        fences = enumerate(await store.fences(8))
        commits = [Commit(i, fence, name.encode(), puts=[("t", name, b"")]) for i, fence in fences]
        if all(await store.commit(commits)):
            acknowledged.add(name)

    async def has_left_old_master():
        await retry_on_store_error(write_entry)
        masters = await store._topology.get_masters()
        return not any(master.name.endswith(old_master.address) for master in masters)

    await retry_on_store_error(write_entry)
    old_master = request_failover()
    await wait_until(has_left_old_master)
    for table in await store.tables([(shard, "t") for shard in range(8)]):
        assert acknowledged <= table.keys()
    return old_master


async def test_a_planned_sentinel_failover_loses_nothing(connect):
    with RedisSentinels() as sentinels:
        store = await connect(sentinels.url)
        await assert_failover_loses_no_write(store, sentinels.request_failover)


async def test_the_store_follows_a_sentinel_failover(connect):
    with RedisSentinels() as sentinels:
        with pytest.raises(SettingsError, match="is a Sentinel"):
            await connect(sentinels.sentinels[0].url)
        with pytest.raises(StoreError, match="no master named 'perdure-not'"):
            await connect(f"{sentinels.url}-not")
        store = await connect(sentinels.url.replace("//", f"//{LOOPBACK}:{find_free_port()},"))
        await store.require_durable()
        await append_to_shards(store, b"before")
        sentinels.force_failover()
        await retry_on_store_error(lambda: append_to_shards(store, b"after"))
        assert await read_shard_logs(store) == [[b"before", b"after"]] * 8


@pytest.fixture(scope="module")
def cluster():
    with RedisCluster() as nodes:
        yield nodes


class TestCluster(StoreContract):
    @pytest.fixture
    def open_store(self, cluster):
        return lambda namespace: RedisStore.connect(cluster.url, namespace)

    async def test_the_documented_command_prints_a_history(self, cluster, connect, namespace):
        events = await helpers.write_run(await connect(cluster.url), "order-1001")
        options = f"--cluster-only-masters --cluster call {LOOPBACK}:{cluster.masters[0].port}"
        output = helpers.run_documented_command(options, namespace)
        [history] = re.findall(r"^\S+: (\[.*)", output, re.MULTILINE)
        assert json.loads(history) == events

    async def test_search_results_equal_those_of_a_plain_filter(
        self, cluster, connect, monkeypatch
    ):
        await assert_searches_agree(await connect(cluster.url), Random(4), 15, monkeypatch)

    async def test_every_master_must_be_durable(self, cluster, connect):
        store, last_master = await connect(cluster.url), cluster.masters[-1]
        execute_command(last_master, "CONFIG SET", "appendfsync", "everysec")
        with pytest.raises(SettingsError, match=f"{last_master.port} can lose"):
            await store.require_durable()
        execute_command(last_master, "CONFIG SET", "appendfsync", "always")
        await store.require_durable()

    async def test_a_commit_fails_atomically_until_a_slot_has_migrated(self, cluster, connect):
        store, slot = await connect(cluster.url), key_slot(b"0")
        await append_to_shards(store, b"before", shard_count=1)
        masters = cluster.masters
        [source] = [
            node for node in masters if execute_command(node, "CLUSTER COUNTKEYSINSLOT", slot)
        ]
        target = next(node for node in masters if node is not source)
        source_id, target_id = (execute_command(node, "CLUSTER MYID") for node in (source, target))
        execute_command(target, "CLUSTER SETSLOT", slot, "IMPORTING", source_id)
        execute_command(source, "CLUSTER SETSLOT", slot, "MIGRATING", target_id)
        with pytest.raises(StoreError, match="TryAgain"):
            await append_to_shards(store, b"during", shard_count=1)
        assert await read_shard_logs(store, shard_count=1) == [[b"before"]]
        keys = execute_command(source, "CLUSTER GETKEYSINSLOT", slot, 10_000)
        execute_command(source, "MIGRATE", LOOPBACK, target.port, "", 0, 30_000, "KEYS", *keys)
        for node in target, *masters:
            execute_command(node, "CLUSTER SETSLOT", slot, "NODE", target_id)
        await append_to_shards(store, b"after", shard_count=1)
        assert await read_shard_logs(store, shard_count=1) == [[b"before", b"after"]]

    async def test_each_master_requires_its_own_replica(self, cluster, connect, processes):
        store = await connect(cluster.url)
        await append_to_shards(store, b"before")
        replica = next(node for node in cluster.nodes if node not in cluster.masters)
        replica.kill()
        with pytest.raises(StoreError, match=f"only 0 of 1 .* missing: {replica.address}"):
            await append_to_shards(store, b"after")
        assert start_forget_replica(processes, cluster.url, replica).wait() == 0
        await append_to_shards(store, b"after")
        assert await read_shard_logs(store) == [[b"before", b"after"]] * 8
        cluster.restart_as_replica(replica)

    async def test_a_planned_failover_loses_nothing(self, cluster, connect):
        store = await connect(cluster.url)
        cluster.wait_for_demotion(
            await assert_failover_loses_no_write(store, cluster.request_failover)
        )

    async def test_a_failover_of_the_only_seed_loses_nothing(self, cluster, connect):
        seed = cluster.masters[0]
        store = await connect(seed.url)
        await append_to_shards(store, b"before")
        assert all(execute_command(master, "DBSIZE") for master in cluster.masters)
        cluster.force_failover(seed)
        await retry_on_store_error(lambda: append_to_shards(store, b"after"))
        assert await read_shard_logs(store) == [[b"before", b"after"]] * 8
