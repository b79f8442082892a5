"""Scenarios that fail over replicated servers under load. Work must resume during each outage."""

import asyncio
from functools import partial

from tests.chaos.cluster import open_cluster
from tests.chaos.fault_sequences import run_fault_sequence
from tests.chaos.faults import Fault
from tests.support.managed_process import LOOPBACK
from tests.support.polling import wait_until
from tests.support.proxy import Proxy
from tests.support.replicated import (
    RedisCluster,
    RedisReplicas,
    RedisSentinels,
    execute_command,
    join_urls,
    start_rabbit_cluster,
)
from tests.support.servers import RedisServer


async def _run_failovers(redis_url, amqp_url, injectors, random, round_count):
    """`injectors` maps a fault's name to a function of the cluster. Measures each fault's stall."""
    max_stalls_s = dict.fromkeys(injectors, 0.0)

    async def inject_and_measure(name, _duration_s):
        async with asyncio.TaskGroup() as group:
            fault_task = group.create_task(injectors[name](cluster))
            while not fault_task.done():
                max_stalls_s[name] = max(max_stalls_s[name], await cluster.probe_shards())

    async with open_cluster(redis_url, amqp_url) as cluster:
        faults = [Fault(name, cluster, partial(inject_and_measure, name)) for name in injectors]
        measurements = await run_fault_sequence(
            cluster,
            faults * round_count,
            random,
            faults_per_round=1,
            durations_s=[0],
            minimal_count=20,
            mixed_count=10,
        )
    return measurements | {
        f"max stall s, {name}": stall_s for name, stall_s in max_stalls_s.items()
    }


async def _crash_master(redis, cluster):
    old_master = await asyncio.to_thread(redis.force_failover)
    await cluster.probe_shards()
    await asyncio.to_thread(redis.restart_as_replica, old_master)


async def _pause_master(redis, cluster):
    """The master resumes after it is replaced, and executes the commands that were waiting."""
    old_master = redis.masters[0]
    old_master.process.pause()
    await cluster.probe_shards()
    old_master.process.resume()
    await asyncio.to_thread(redis.wait_for_demotion, old_master)


async def _request_failover(redis, options, _cluster):
    old_master = await asyncio.to_thread(redis.request_failover, *options)
    await asyncio.to_thread(redis.wait_for_demotion, old_master)


async def _promote_lost_replica(sentinels, random, cluster):
    """Kills a replica and later the master, and makes the Sentinels promote that replica."""
    [master] = sentinels.masters
    lost_replica, other_replica = random.sample([n for n in sentinels.nodes if n is not master], 2)
    execute_command(other_replica, "CONFIG SET", "replica-priority", 0)
    pattern = f"missing: {lost_replica.address}"
    earlier_matches = cluster.count_log_matches(pattern)
    lost_replica.kill()
    await wait_until(lambda: cluster.count_log_matches(pattern) - earlier_matches, pattern)
    master.kill()
    await asyncio.to_thread(lost_replica.start)
    await cluster.probe_shards()
    assert sentinels.masters == [lost_replica]
    execute_command(other_replica, "CONFIG SET", "replica-priority", 100)
    await asyncio.to_thread(sentinels.restart_as_replica, master)


async def run_sentinel_failovers(amqp_url, random, round_count):
    with RedisSentinels() as redis:
        injectors = {
            "SENTINEL FAILOVER": partial(_request_failover, redis, ()),
            "SIGKILL master": partial(_crash_master, redis),
            "SIGSTOP master": partial(_pause_master, redis),
            "SIGKILL replica, then master": partial(_promote_lost_replica, redis, random),
        }
        return await _run_failovers(redis.url, amqp_url, injectors, random, round_count)


async def run_redis_cluster_failovers(amqp_url, random, round_count):
    with RedisCluster() as redis:
        injectors = {
            "CLUSTER FAILOVER": partial(_request_failover, redis, ()),
            "CLUSTER FAILOVER TAKEOVER": partial(_request_failover, redis, ("TAKEOVER",)),
            "SIGKILL master": partial(_crash_master, redis),
            "SIGSTOP master": partial(_pause_master, redis),
        }
        return await _run_failovers(redis.url, amqp_url, injectors, random, round_count)


async def run_host_name_failovers(amqp_url, random, round_count):
    """A proxy stands in for a DNS name: a new target applies only to new connections."""

    async def demote_then_promote(_cluster):
        old_master = await asyncio.to_thread(redis.request_failover)
        host_name.set_target(redis.masters[0].url)
        await asyncio.to_thread(redis.wait_for_demotion, old_master)

    async def promote_then_demote(cluster):
        [old_master] = redis.masters
        successor, replica = random.sample([n for n in redis.nodes if n is not old_master], 2)
        execute_command(successor, "REPLICAOF", "NO", "ONE")
        execute_command(replica, "REPLICAOF", LOOPBACK, successor.port)
        host_name.set_target(successor.url)
        await cluster.probe_shards()
        execute_command(old_master, "REPLICAOF", LOOPBACK, successor.port)
        await asyncio.to_thread(redis.wait_for_demotion, old_master)

    with RedisReplicas() as redis, Proxy(redis.masters[0].url) as host_name:
        injectors = {"FAILOVER": demote_then_promote, "REPLICAOF NO ONE": promote_then_demote}
        return await _run_failovers(host_name.url, amqp_url, injectors, random, round_count)


async def _take_broker_node_down(start_outage, end_outage, cluster):
    await asyncio.to_thread(start_outage)
    await cluster.probe_shards()
    async with cluster.list_nodes("worker")[0].suspend_supervision() as process:
        await asyncio.to_thread(process.stop)  # Its replacement must connect during the outage.
    await cluster.probe_shards()
    assert cluster.count_log_matches("undecodable frames are dropped"), "the queue was always up"
    await asyncio.to_thread(end_outage)


async def run_rabbit_cluster_failovers(random, round_count):
    """The roles start on the first node, which has the dead-letter queue, and move to the next."""
    with RedisServer() as redis, start_rabbit_cluster() as (first, second, third):

        def replace_third_node():
            third.kill()
            third.start()

        outages = {
            "SIGKILL node 1": (first.kill, first.start),
            "SIGTERM node 2": (second.stop, second.start),
            "SIGSTOP node 3": (lambda: third.process.pause(), replace_third_node),
        }
        injectors = {name: partial(_take_broker_node_down, *pair) for name, pair in outages.items()}
        amqp_url = join_urls(first.url, second.url, third.url)
        return await _run_failovers(redis.url, amqp_url, injectors, random, round_count)
