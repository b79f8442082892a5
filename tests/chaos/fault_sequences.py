"""Scenarios that inject a sequence of faults into a cluster under load."""

import asyncio
import itertools
import statistics
import time
from collections import defaultdict

from tests.chaos import faults
from tests.chaos.cluster import open_cluster
from tests.chaos.load import assert_invariants, generate_load
from tests.support.polling import wait_until
from tests.support.servers import RabbitServer, RedisServer
from tests.support.tls_servers import PASSWORD, SecureRabbitServer, SecureRedisServer

PROXIED_NAMES = ("coordinator-1", "decider-1", "worker-1", "client")
# Some faults end before a lease or a heartbeat timeout expires, some as it does, and some after.
DURATIONS_S = (0.2, 1, 1, 3, 4.5, 5.5, 8)


def sample_faults(candidates, count, random):
    """Selects every element of `candidates` once before it selects any again."""
    selected = []
    while len(selected) < count:
        selected += random.sample(candidates, len(candidates))
    return selected[:count]


async def run_fault_sequence(
    cluster,
    sequence,
    random,
    *,
    min_workload_count=0,
    faults_per_round=3,
    durations_s=DURATIONS_S,
    minimal_count=150,
    mixed_count=40,
    **load_options,
):
    """The faults of a round may overlap. After each round, work must resume on every shard.

    `minimal_count`, `mixed_count` and `load_options` are passed to `generate_load`.
    """
    locks, started_s, recovery_times_s = defaultdict(asyncio.Lock), time.monotonic(), []

    async def inject_fault(fault, delay_s, duration_s):
        await asyncio.sleep(delay_s)
        async with locks[fault.target]:
            duration_text = f" for {duration_s:g} s" if duration_s else ""
            print(f"{time.strftime('%X')} {fault.name}{duration_text}", flush=True)
            await fault.inject(duration_s)

    async with generate_load(
        cluster.client, random, minimal_count, mixed_count, **load_options
    ) as load:
        await cluster.probe_shards()
        injected_count = 0
        for round_faults in itertools.batched(sequence, faults_per_round, strict=False):
            async with asyncio.TaskGroup() as group:
                for fault in round_faults:
                    delay_s = 2 * random.random()
                    group.create_task(inject_fault(fault, delay_s, random.choice(durations_s)))
            recovery_times_s.append(recovery_s := await cluster.probe_shards())
            print(f"  resumed in {recovery_s:.1f} s; {load.finished_count:,} finished", flush=True)
            # Spreads the workloads evenly over the rounds.
            injected_count += len(round_faults)
            target_count = min_workload_count * injected_count / len(sequence)
            await wait_until(
                lambda count=target_count: load.finished_count >= count,
                f"{target_count:,.0f} workloads to finish",
                600,
            )
    return {
        "faults": len(sequence),
        "seconds": time.monotonic() - started_s,
        "median recovery s": statistics.median(recovery_times_s),
        "max recovery s": max(recovery_times_s),
        **await assert_invariants(cluster.client),
    }


async def run_all_faults(random, fault_count, min_workload_count, store_type=RedisServer):
    with store_type() as store, RabbitServer() as rabbit:
        async with open_cluster(store.url, rabbit.url, proxied_names=PROXIED_NAMES) as cluster:
            candidates = faults.list_all_faults(cluster, store, rabbit)
            sequence = sample_faults(candidates, fault_count, random)
            return await run_fault_sequence(
                cluster, sequence, random, min_workload_count=min_workload_count
            )


async def run_node_faults(random, fault_count, min_workload_count):
    """Three nodes, and a worker and a decider that take their overflow."""
    roles, proxied_names = ("node", "node", "node", "decider", "worker"), ("node-1", "node-2")
    with RedisServer() as redis, RabbitServer() as rabbit:
        async with open_cluster(
            redis.url, rabbit.url, roles=roles, proxied_names=proxied_names
        ) as cluster:
            sequence = sample_faults(
                faults.list_all_faults(cluster, redis, rabbit), fault_count, random
            )
            return await run_fault_sequence(
                cluster, sequence, random, min_workload_count=min_workload_count
            )


async def run_tls_faults(random):
    with SecureRedisServer() as redis, SecureRabbitServer() as rabbit:
        async with open_cluster(redis.url, rabbit.url) as cluster:
            sequence = faults.list_store_faults(redis) + faults.list_rabbit_faults(rabbit)[:2]
            measurements = await run_fault_sequence(
                cluster, sequence, random, faults_per_round=2, minimal_count=20
            )
            password_prefix = PASSWORD.partition("/")[0]  # the same when it is URL-encoded
            assert not cluster.count_log_matches(password_prefix), "a log contains the password"
            return measurements
