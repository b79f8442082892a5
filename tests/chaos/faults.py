"""The faults of processes, servers and connections. Each ends itself after a given duration."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from tests.support.postgres_server import PostgresServer


class Fault(NamedTuple):
    name: str
    target: object  # two faults with the same target never overlap
    inject: Callable[[float], Awaitable[None]]  # takes the duration in seconds


def list_all_faults(cluster, store, rabbit):
    """Repeats the servers' faults, because they are few and affect every process."""
    server_faults = list_store_faults(store) * 3 + list_rabbit_faults(rabbit) * 2
    return list_process_faults(cluster) + list_connection_faults(cluster, store) + server_faults


def list_process_faults(cluster):
    injectors = {"SIGKILL": _kill_node, "SIGSTOP": _pause_node, "SIGTERM": _terminate_node}
    return [
        Fault(f"{signal_name} {node.name}", node, partial(inject, node))
        for node in cluster.nodes
        for signal_name, inject in injectors.items()
    ]


def list_store_faults(server):
    name = _get_store_name(server)
    pause_fault = Fault(f"SIGSTOP {name}", server, partial(_pause_process, server))
    if isinstance(server, PostgresServer):  # It has a process for each connection.
        pause_fault = _build_outage(pause_fault.name, server, server.pause, server.resume)
    return [_build_outage(f"SIGKILL {name}", server, server.kill, server.start), pause_fault]


def list_rabbit_faults(server):
    set_alarm = server.set_memory_alarm
    return [
        _build_outage("restart RabbitMQ", server, server.stop, server.start),
        _build_outage("wipe RabbitMQ", server, server.kill, server.wipe_data),
        Fault("SIGSTOP RabbitMQ", server, partial(_pause_process, server)),
        _build_outage(
            "memory alarm in RabbitMQ", server, partial(set_alarm, True), partial(set_alarm, False)
        ),
    ]


def list_connection_faults(cluster, store):
    faults = []
    for (name, url_setting), proxy in cluster.proxies.items():
        if url_setting == "store_url" and name.startswith("worker"):
            continue  # workers never use the store
        outages = {
            "drop": partial(proxy.drop_connections, reject_new=True),
            "black-hole": proxy.black_hole,
            "black-hole replies on": partial(proxy.black_hole, replies_only=True),
        }
        server_name = _get_store_name(store) if url_setting == "store_url" else "RabbitMQ"
        label = f"{name}'s connection to {server_name}"
        faults += [
            _build_outage(f"{verb} {label}", proxy, start_outage, proxy.restore_connectivity)
            for verb, start_outage in outages.items()
        ]
    return faults


def _get_store_name(server):
    return "PostgreSQL" if isinstance(server, PostgresServer) else "Redis"


def _build_outage(name, target, start_outage, end_outage):
    return Fault(name, target, partial(_run_outage, start_outage, end_outage))


async def _run_outage(start_outage, end_outage, duration_s):
    await asyncio.to_thread(start_outage)
    await asyncio.sleep(duration_s)
    await asyncio.to_thread(end_outage)


async def _kill_node(node, duration_s):
    async with node.suspend_supervision() as process:
        process.kill()
        await asyncio.sleep(duration_s)


async def _terminate_node(node, duration_s):
    async with node.suspend_supervision() as process:
        status = await asyncio.to_thread(process.stop, 60)
        assert status == 0, f"{node.name} exited with status {status} after SIGTERM, expected 0"


async def _pause_node(node, duration_s):
    await node.wait_until_ready()
    await _pause_process(node, duration_s)


async def _pause_process(target, duration_s):
    """Takes a node or a server, because an earlier fault may have replaced its process."""
    await _run_outage(target.process.pause, target.process.resume, duration_s)
