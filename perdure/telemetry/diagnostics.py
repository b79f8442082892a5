"""The checks of `perdure doctor`. None of them writes to the store."""

import asyncio
import contextlib
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from msgspec import Struct

from perdure.shared.backends import StoreMissingError, create_transport, open_store, require_durable
from perdure.shared.config.settings import Settings
from perdure.shared.config.urls import POSTGRES_SCHEMES, parse_scheme
from perdure.shared.errors import PerdureError
from perdure.shared.payloads.blobs import BlobStore
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.runtime import Runtime
from perdure.shared.storage.durability import DurabilityRisk
from perdure.shared.storage.store_reader import (
    FORMAT_VERSION,
    UnsupportedFormatError,
    read_store_metadata,
)
from perdure.shared.store import Store, StoreError
from perdure.shared.transport import TransportError
from perdure.starter.rpc.rpc_client import RpcClient
from perdure.starter.storage.archive import Archive
from perdure.starter.visibility.cluster_status import ClusterStatus
from perdure.telemetry.health import count_stuck_runs
from perdure.telemetry.setup import format_missing_extra

if TYPE_CHECKING:
    from perdure.shared.storage.stores.postgres import PostgresStore

if TYPE_CHECKING:
    from perdure.shared.storage.stores.redis_memory import Forecast

MIN_REDIS_VERSION = (7, 0)
MIN_FREE_DISK_BYTES = 256 * 1024 * 1024
ECHO_TIMEOUT_S = 5.0
HOUR_S, DAY_S = 3_600, 86_400
MEMORY_WARNING_S = 14 * DAY_S
MEMORY_FIX = "raise maxmemory, or archive closed runs with PERDURE_ARCHIVE_URL"

type Severity = Literal["ok", "warning", "problem"]


class DiagnosticResult(Struct, frozen=True):
    check: str
    status: Severity
    message: str
    fix: str | None = None


async def run_diagnostics(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    """Yields each result when it is known. An unreachable server does not end the other checks."""
    for result in _check_settings(settings):
        yield result
    checks = [("file", _check_file, "PERDURE_DB")]
    if settings.uses_services:
        checks = [
            ("store", _check_other_store, "PERDURE_STORE_URL, and that the server is running")
            if settings.store_url
            else ("redis", _check_redis, "PERDURE_REDIS_URL, and that the server is running"),
            ("rabbitmq", _check_broker, "PERDURE_AMQP_URL, and that the server is running"),
        ]
    if settings.blob_url:
        checks.append(("blobs", _check_blob_store, "PERDURE_BLOB_URL, and its credentials"))
    if settings.archive_url:
        checks.append(("archive", _check_archive, "PERDURE_ARCHIVE_URL, and its credentials"))
    for name, run_check, setting in checks:
        try:
            async for result in run_check(settings):
                yield result
        except (PerdureError, StoreError, TransportError, UnsupportedFormatError) as error:
            yield DiagnosticResult(name, "problem", str(error), f"check {setting}")


def _check_settings(settings: Settings) -> Iterator[DiagnosticResult]:
    store_name = parse_scheme(settings.store_url or "") or "Redis"
    backend = f"{store_name} and RabbitMQ" if settings.uses_services else "the embedded engine"
    yield DiagnosticResult("settings", "ok", f"namespace {settings.namespace} on {backend}")
    try:
        PayloadProcessor.from_settings(settings)
    except PerdureError as error:
        yield DiagnosticResult("payloads", "problem", str(error))
    if settings.telemetry_port is not None and find_spec("prometheus_client") is None:
        yield DiagnosticResult("telemetry", "warning", format_missing_extra("metrics"))


async def _check_file(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    path = Path(settings.db).absolute()
    try:
        store = await open_store(settings)
    except StoreMissingError:
        fix = "`perdure dev` creates it; the services need PERDURE_REDIS_URL and PERDURE_AMQP_URL"
        yield DiagnosticResult("file", "warning", f"there is no database at {path}", fix)
        return
    yield DiagnosticResult("file", "ok", str(path))
    async for result in _check_store(store):
        yield result
    if (free_bytes := shutil.disk_usage(path).free) < MIN_FREE_DISK_BYTES:
        fix = "free space on that disk"
        yield DiagnosticResult("disk", "warning", f"{free_bytes // 2**20} MB is free", fix)
    try:
        async for result in _check_roles(settings):
            yield result
    except PerdureError:
        fix = "start `perdure dev APP`"
        yield DiagnosticResult("roles", "warning", "no engine is running on this file", fix)


async def _check_redis(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    from perdure.shared.storage.stores import redis_health, redis_memory
    from perdure.shared.storage.stores.redis_master import NotMasterError
    from perdure.shared.storage.stores.redis_node import parse_info
    from perdure.shared.storage.stores.redis_replicas import MissingReplicaError
    from perdure.shared.storage.stores.redis_topology import RedisTopology
    from perdure.shared.storage.stores.redis_url import parse_redis_url

    topology = RedisTopology(parse_redis_url(settings.redis_url or ""))
    try:
        for node, [info] in await topology.execute_on_masters([("INFO",)]):
            yield _check_redis_node(node.name, parse_info(info))
        risks = await redis_health.find_durability_risks(topology)
        for result in _describe_risks(risks, settings, "writes are synced and never evicted"):
            yield result
        if usage := await redis_health.check_memory_usage(topology):
            message = f"{usage}, so new runs are rejected"
            yield DiagnosticResult("memory", "problem", message, MEMORY_FIX)
        else:
            store = await open_store(settings)
            try:
                forecasts = await redis_memory.compute_forecasts(store, topology)
            finally:
                await store.close()
            for forecast in forecasts:
                yield _describe_forecast(forecast)
        for master in await topology.get_masters():
            replicas, connected, _ = await master.read_status()
            if len(connected) < replicas.required_count:
                raise MissingReplicaError(master.name, replicas, connected)
            if replicas.addresses:
                message = f"{master.name} replicates each commit to {', '.join(connected)}"
                yield DiagnosticResult("replicas", "ok", message)
    except MissingReplicaError as error:
        yield DiagnosticResult("replicas", "problem", error.problem, error.fix)
        return
    except NotMasterError:  # `_check_redis_node` has reported it
        return
    finally:
        await topology.close()
    async for result in _check_store(await open_store(settings)):
        yield result


def _describe_forecast(forecast: Forecast) -> DiagnosticResult:
    usage = f"{forecast.node_name} uses {forecast.latest.used_bytes / 2**20:,.0f} MB"
    hourly_mb = forecast.growth_bytes * HOUR_S / forecast.period_s / 2**20
    rate = f"{hourly_mb:+,.1f} MB an hour over the last {forecast.period_s // 60} min"
    if (remaining_s := forecast.remaining_s) is None:
        return DiagnosticResult("memory", "ok", f"{usage}, {rate}")
    unit, unit_s = ("days", DAY_S) if remaining_s >= 2 * DAY_S else ("hours", HOUR_S)
    message = f"{usage}, {rate}; at that rate it is full in {remaining_s / unit_s:,.1f} {unit}"
    if remaining_s < MEMORY_WARNING_S:
        return DiagnosticResult("memory", "warning", message, MEMORY_FIX)
    return DiagnosticResult("memory", "ok", message)


def _check_redis_node(name: str, info: dict[str, str]) -> DiagnosticResult:
    version = info.get("redis_version")
    if version and tuple(map(int, version.split(".")[:2])) < MIN_REDIS_VERSION:
        problem, fix = f"is version {version}", "upgrade to 7.0 or later"
    elif info.get("role") == "slave":
        problem, fix = "is a replica", "point PERDURE_REDIS_URL at the primary, or at Sentinel"
    elif info.get("aof_last_write_status") == "err":
        problem, fix = "cannot write its append-only file", "free space on its disk"
    else:
        return DiagnosticResult("redis", "ok", f"{name}, version {version or 'unknown'}")
    return DiagnosticResult("redis", "problem", f"{name} {problem}", fix)


async def _check_other_store(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    async with contextlib.AsyncExitStack() as cleanup:
        store = await open_store(settings)
        cleanup.push_async_callback(store.close)
        if parse_scheme(settings.store_url or "") in POSTGRES_SCHEMES:
            postgres = cast("PostgresStore", store)
            yield DiagnosticResult("postgresql", "ok", postgres.description)
            risks = await postgres.find_durability_risks()
            for result in _describe_risks(risks, settings, "commits are synced"):
                yield result
        else:
            await require_durable(store, settings)
        cleanup.pop_all()  # `_check_store` closes it
    async for result in _check_store(store):
        yield result


def _describe_risks(
    risks: list[DurabilityRisk], settings: Settings, ok_message: str
) -> Iterator[DiagnosticResult]:
    for risk in risks:
        status: Severity = (
            "problem" if risk.is_fatal and not settings.accept_data_loss else "warning"
        )
        yield DiagnosticResult("durability", status, risk.message, risk.fix)
    if not risks:
        yield DiagnosticResult("durability", "ok", ok_message)


async def _check_blob_store(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    await BlobStore(settings.blob_url or "", settings.namespace).check_access()
    yield DiagnosticResult("blobs", "ok", "PERDURE_BLOB_URL is reachable")


async def _check_archive(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    await Archive(settings.archive_url or "", settings.namespace).check_access()
    yield DiagnosticResult("archive", "ok", "PERDURE_ARCHIVE_URL is reachable")


async def _check_store(store: Store) -> AsyncIterator[DiagnosticResult]:
    try:
        metadata = await read_store_metadata(store)
        stuck_count = await count_stuck_runs(store, metadata.shards) if metadata else 0
    except UnsupportedFormatError as error:
        yield DiagnosticResult("store", "problem", str(error))
        return
    finally:
        await store.close()
    if metadata is None:
        fix = "check PERDURE_NAMESPACE, unless it is new"
        yield DiagnosticResult("store", "warning", "this namespace has never been used", fix)
        return
    shards = "1 shard" if metadata.shards == 1 else f"{metadata.shards} shards"
    yield DiagnosticResult("store", "ok", f"format {metadata.format}, {shards}")
    if metadata.format < FORMAT_VERSION:
        fix = "run `perdure migrate` once every process and client is upgraded"
        problem = f"format {FORMAT_VERSION} is smaller and faster than format {metadata.format}"
        yield DiagnosticResult("store", "warning", problem, fix)
    if stuck_count:
        fix = "`perdure list --status stuck` lists them; they resume once fixed code is deployed"
        yield DiagnosticResult("runs", "warning", f"stuck runs: {stuck_count}", fix)


async def _check_broker(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    transport, echoed = create_transport(settings), asyncio.Event()
    name = getattr(transport, "peer_name", "the broker")
    address = f"doctor-{Runtime().generate_id()}"
    await transport.open([address], lambda _: echoed.set(), lambda: None)
    try:
        transport.send(address, b"echo")
        await asyncio.wait_for(echoed.wait(), ECHO_TIMEOUT_S)
    except TimeoutError:
        fix = "look for a memory or disk alarm with `rabbitmq-diagnostics alarms`"
        yield DiagnosticResult("rabbitmq", "problem", f"{name} delivers no messages", fix)
        return
    finally:
        await transport.close()
    yield DiagnosticResult("rabbitmq", "ok", f"{name} delivers messages")
    async for result in _check_roles(settings):
        yield result


async def _check_roles(settings: Settings) -> AsyncIterator[DiagnosticResult]:
    rpc_client = RpcClient(create_transport(settings), Runtime())
    await rpc_client.open()
    try:
        responses = await rpc_client.request_status(optional=True)
    finally:
        await rpc_client.close()
    if not responses:
        fix = "start `perdure coordinator`"
        yield DiagnosticResult("roles", "warning", "no coordinator responds", fix)
        return
    cluster = ClusterStatus(responses)
    counts = Counter(member.role for member in cluster.list_workers() if member.state == "serving")
    summary = f"coordinators: {len(responses)}, deciders: {counts['decider']}, "
    summary += f"workers: {counts['worker']}"
    if missing := [f"`perdure {role} APP`" for role in ("decider", "worker") if role not in counts]:
        yield DiagnosticResult("roles", "warning", summary, f"start {' and '.join(missing)}")
    else:
        yield DiagnosticResult("roles", "ok", summary)
    for info in cluster.list_queues():
        # Routes with a domain are skipped, because an SWF poller is visible only while it polls.
        if info.waiting and not info.workers and info.domain is None:
            role = "worker" if info.kind == "activity" else "decider"
            message = f"no {role} serves {info.name} on queue {info.queue}; waiting: {info.waiting}"
            fix = f"start a {role} that defines it, on that queue"
            yield DiagnosticResult("backlog", "problem", message, fix)
