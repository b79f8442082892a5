"""Runs the scenarios on private servers, and exits non-zero if any fails."""

import argparse
import os
import sys
import time
import traceback
from functools import partial
from random import Random

import uvloop

from tests.chaos import (
    deploys,
    embedded,
    failovers,
    fault_sequences,
    postgres_failovers,
    recovery,
    resource_exhaustion,
    size_limits,
)
from tests.support.postgres_server import PostgresServer
from tests.support.servers import RabbitServer, RedisServer

STORE_TYPES = {"redis": RedisServer, "postgres": PostgresServer}


def _provide_broker(scenario):
    async def run(random, options):
        with RabbitServer() as rabbit:
            return await scenario(rabbit.url, random)

    return run


def _provide_broker_and_rounds(scenario):
    def run(random, options):
        return _provide_broker(partial(scenario, round_count=options.rounds))(random, options)

    return run


def _provide_servers(scenario):
    async def run(random, options):
        with STORE_TYPES[options.store]() as store, RabbitServer() as rabbit:
            return await scenario(store.url, rabbit.url, random)

    return run


# Each takes a `Random` and the command's options, and returns its measurements by label.
SCENARIOS = {
    "recovery": _provide_servers(recovery.run_recovery),
    "deploys": _provide_servers(deploys.run_deploys),
    "upgrade": _provide_servers(deploys.run_upgrade),
    "poison": _provide_servers(recovery.run_poison_task),
    "node-recovery": _provide_servers(recovery.run_node_recovery),
    "node-poison": _provide_servers(partial(recovery.run_poison_task, roles=("node", "node"))),
    "deadline": _provide_servers(resource_exhaustion.run_client_timeout),
    "maxmemory": _provide_broker(resource_exhaustion.run_maxmemory),
    "no-workers": lambda random, options: resource_exhaustion.run_without_workers(options.idle),
    "cluster": _provide_broker_and_rounds(failovers.run_redis_cluster_failovers),
    "sentinel": _provide_broker_and_rounds(failovers.run_sentinel_failovers),
    "host-name": _provide_broker_and_rounds(failovers.run_host_name_failovers),
    "postgres-standby": _provide_broker_and_rounds(postgres_failovers.run_postgres_failovers),
    "rabbit-cluster": lambda random, options: failovers.run_rabbit_cluster_failovers(
        random, options.rounds
    ),
    "tls": lambda random, options: fault_sequences.run_tls_faults(random),
    "embedded": lambda random, options: embedded.run_repeated_kills(random),
    "full-disk": lambda random, options: embedded.run_full_disk(),
    "open-tasks": _provide_servers(size_limits.run_open_tasks),
    "long-history": _provide_servers(size_limits.run_long_history),
    "large-decision": _provide_servers(size_limits.run_large_decision),
    "storm": lambda random, options: fault_sequences.run_all_faults(
        random, options.faults, options.workflows, STORE_TYPES[options.store]
    ),
    "node-storm": lambda random, options: fault_sequences.run_node_faults(
        random, options.faults // 2, options.workflows // 4
    ),
    "postgres-storm": lambda random, options: fault_sequences.run_all_faults(
        random, options.faults // 2, options.workflows // 4, PostgresServer
    ),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add_argument = parser.add_argument
    add_argument("scenarios", nargs="*", choices=SCENARIOS, help="default: all")
    add_argument("--seed", type=int, default=int(time.time()), help="selects and orders the faults")
    add_argument("--faults", type=int, default=106, help="storm: the fault count (default: 106)")
    add_argument("--workflows", type=int, default=100_000, help="storm: the minimum workflow count")
    add_argument("--idle", type=float, default=120, help="no-workers: seconds without workers")
    add_argument("--rounds", type=int, default=2, help="failovers: repetitions of each fault")
    add_argument("--store", choices=STORE_TYPES, default="redis", help="if a scenario takes either")
    options = parser.parse_args()
    failed_names = []
    for name in options.scenarios or SCENARIOS:
        print(f"== {name}, seed {options.seed}", flush=True)
        try:
            measurements = uvloop.run(SCENARIOS[name](Random(options.seed), options))
        except Exception:
            traceback.print_exc(limit=-4)
            # A process that is starved of CPU misses heartbeats, so the load may explain a failure.
            print(f"FAILED {name}, at a load of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
            failed_names.append(name)
        else:
            fields = (f"{label}: {round(value, 2):,}" for label, value in measurements.items())
            print(f"passed {name}: {'; '.join(fields)}", flush=True)
    if failed_names:
        sys.exit(f"failed: {', '.join(failed_names)}")


main()
