"""The short form of `python -m tests.chaos`."""

from random import Random

import pytest

from tests.chaos import deploys, embedded, fault_sequences, faults, resource_exhaustion
from tests.chaos.cluster import open_cluster
from tests.support.servers import RabbitServer, RedisServer

SHORT_SEQUENCE = [
    *("SIGKILL coordinator-1", "SIGKILL worker-2", "SIGSTOP decider-1"),
    "drop client's connection to RabbitMQ",
    *("SIGKILL Redis", "wipe RabbitMQ", "SIGTERM coordinator-2"),
    "black-hole replies on coordinator-1's connection to Redis",
]


@pytest.mark.timeout(300)  # RabbitMQ starts twice, which is slow on a loaded machine
async def test_every_invariant_holds_through_a_short_fault_sequence():
    proxied_names = ("coordinator-1", "client")
    with RedisServer() as redis, RabbitServer() as rabbit:
        async with open_cluster(redis.url, rabbit.url, proxied_names=proxied_names) as cluster:
            all_faults = faults.list_all_faults(cluster, redis, rabbit)
            faults_by_name = {fault.name: fault for fault in all_faults}
            measurements = await fault_sequences.run_fault_sequence(
                cluster,
                [faults_by_name[name] for name in SHORT_SEQUENCE],
                Random(1),
                min_workload_count=200,
                faults_per_round=4,
                durations_s=[1],
                minimal_count=5,
                mixed_count=10,
            )
    assert measurements["workflows"] >= 200


@pytest.mark.skipif(not deploys.has_first_release(), reason="requires the git history")
async def test_an_upgrade_from_the_first_release_under_load_fails_no_call(redis_url, amqp_url):
    assert (await deploys.run_upgrade(redis_url, amqp_url, Random(1)))["orders"] > 300


async def test_a_full_redis_rejects_starts_and_lets_open_runs_finish(amqp_url):
    assert (await resource_exhaustion.run_maxmemory(amqp_url, Random(1)))["open runs"] > 100


async def test_the_embedded_engine_loses_no_data_on_sigkill():
    assert (await embedded.run_repeated_kills(Random(1), kill_count=3))["attempts"] > 0


async def test_the_embedded_engine_recovers_from_a_full_disk(tmp_path):
    if not embedded.can_mount_tmpfs(tmp_path):
        pytest.skip("a private mount requires Linux user namespaces")
    assert (await embedded.run_full_disk())["commit failures"] > 0
