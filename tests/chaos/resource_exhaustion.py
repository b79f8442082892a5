"""Scenarios in which a client gets no replies, Redis has no memory, or there are no workers."""

import asyncio
import base64
import itertools
import time
from random import Random

import psutil
import pytest

import perdure
from tests.chaos import app
from tests.chaos.cluster import ROLES, open_cluster
from tests.chaos.load import assert_invariants, wait_until_start_accepted
from tests.support.checkers.operation_log import OperationType, record_operation
from tests.support.proxy import Proxy
from tests.support.servers import RabbitServer, RedisServer

LARGE_PAYLOAD = base64.b85encode(Random(0).randbytes(80_000)).decode()  # does not compress


async def run_client_timeout(store_url, amqp_url, random):
    """A client that receives no reply raises `OutcomeUnknown`, and can safely repeat the start."""
    async with open_cluster(store_url, amqp_url, roles=ROLES) as cluster:
        with Proxy(amqp_url) as proxy:
            settings = cluster.settings | {"amqp_url": proxy.url}
            async with perdure.connect(patience=2, **settings) as client:
                await client.run(app.probe)
                proxy.black_hole(replies_only=True)
                started_s = time.monotonic()
                with pytest.raises(perdure.OutcomeUnknown, match="may or may not"):
                    await client.start(app.probe, id="unknown")
                elapsed_s = time.monotonic() - started_s
                assert await cluster.client.handle("unknown").result() == 1
                proxy.restore_connectivity()
                assert await client.run(app.probe, id="unknown", if_exists="attach") == 1
        record_operation(OperationType.START_REQUESTED, "unknown", "start")
        await assert_invariants(cluster.client)
        return {"s to time out, with patience=2": elapsed_s}


async def run_maxmemory(amqp_url, random):
    with RedisServer(maxmemory="24mb") as redis, redis.create_client() as redis_client:
        async with open_cluster(redis.url, amqp_url, roles=ROLES) as cluster:
            client, holders = cluster.client, []
            with pytest.raises(perdure.LimitExceeded, match="maxmemory"):
                while len(holders) < 1_000:
                    holders.append(await client.start(app.PayloadHolder, LARGE_PAYLOAD))
                    await asyncio.sleep(0.005)
            # Closing a run frees some memory, and the store must stay full regardless.
            redis_client.config_set("maxmemory", "16mb")
            for holder in holders:
                await holder.signal(app.PayloadHolder.release)
            assert {await holder.result() for holder in holders} == {len(LARGE_PAYLOAD)}
            memory = redis_client.info("memory")
            assert memory["used_memory"] > memory["maxmemory"]
            # A coordinator that starts while the store is full must still acquire its shards.
            async with cluster.list_nodes("coordinator")[0].suspend_supervision() as process:
                process.stop()
            with pytest.raises(perdure.LimitExceeded):
                await client.start(app.probe)
            await asyncio.gather(*(holder.delete() for holder in holders))
            await wait_until_start_accepted(client)
            await assert_invariants(client)
            return {"open runs": len(holders), "MB used of 16": memory["used_memory"] / 2**20}


def _measure_resident_mb(pids):
    return {
        name: round(psutil.Process(pid).memory_info().rss / 2**20) for name, pid in pids.items()
    }


async def run_without_workers(duration_s, starts_per_second=1_000):
    """The start rate compresses time: 120 s represents an hour at 33 starts a second."""
    with RedisServer() as redis, RabbitServer() as rabbit:
        roles = ("coordinator", "decider") * 2
        async with open_cluster(redis.url, rabbit.url, roles=roles) as cluster:
            pids = {node.name: node.process.pid for node in cluster.nodes}
            pids["RabbitMQ"] = rabbit.pid
            id_numbers, samples_mb = itertools.count(), []
            for _ in range(4):
                for _ in range(round(duration_s / 4)):
                    ids = [f"waiting-{next(id_numbers)}" for _ in range(starts_per_second)]
                    starts = (cluster.client.start(app.probe, id=id) for id in ids)
                    await asyncio.gather(asyncio.sleep(1), *starts)
                samples_mb.append(_measure_resident_mb(pids))
                print(f"MB after {ids[-1]}: {samples_mb[-1]}", flush=True)
            queue_lengths = await asyncio.to_thread(
                rabbit.run_rabbitmqctl, "list_queues", "--silent", "messages"
            )
            message_count = sum(map(int, queue_lengths.split()))
            assert message_count < 100, f"the broker holds {message_count} messages, expected < 100"
            growth_mb = {name: samples_mb[-1][name] - samples_mb[-2][name] for name in pids}
            max_growth_mb = max(growth_mb.values())
            assert max_growth_mb < 10, f"MB grown in the last quarter: {growth_mb}, expected < 10"
            await cluster.add_nodes("worker", "worker")
            async with asyncio.timeout(1_200):
                while (await cluster.client.list_page(status="running", limit=1)).runs:
                    print(f"MB while the backlog drains: {_measure_resident_mb(pids)}", flush=True)
                    await asyncio.sleep(10)
            measurements = await assert_invariants(cluster.client)
            return {"MB grown in the last quarter": max_growth_mb, **measurements}
