"""Fails over a PostgreSQL primary to its synchronous standby, under load."""

import asyncio

from tests.chaos.cluster import open_cluster
from tests.chaos.fault_sequences import run_fault_sequence
from tests.chaos.faults import Fault
from tests.support.managed_process import LOOPBACK
from tests.support.postgres_server import PostgresServer


async def run_postgres_failovers(amqp_url, random, round_count=2):
    """Each round has a crash and a planned switchover. The URL lists both servers."""
    options = {"synchronous_standby_names": "*"}
    with PostgresServer(**options) as first, PostgresServer(first, **options) as second:
        servers = [first, second]

        def fail_over(end_primary):
            primary, standby = servers
            end_primary(primary)
            standby.run_sql("SELECT pg_promote()")
            primary.restart_as_standby(standby)
            servers.reverse()

        def build_fault(name, end_primary):
            return Fault(name, first, lambda _: asyncio.to_thread(fail_over, end_primary))

        sequence = [
            build_fault("crash of the PostgreSQL primary", PostgresServer.kill),
            build_fault("switchover of the PostgreSQL primary", PostgresServer.stop),
        ]
        url = first.url.replace("@", f"@{LOOPBACK}:{second.port},")
        async with open_cluster(url, amqp_url) as cluster:
            return await run_fault_sequence(
                cluster,
                sequence * round_count,
                random,
                faults_per_round=1,
                durations_s=[0],
                minimal_count=20,
            )
