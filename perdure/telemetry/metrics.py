"""Prometheus metrics: counters and histograms that roles update, and gauges read at each scrape."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import prometheus_client as prometheus
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from perdure.activity_worker.worker import Worker
from perdure.coordinator import Coordinator
from perdure.interceptors import Interceptor, Proceed, RequestCall
from perdure.shared.hooks import Observer
from perdure.shared.messaging.member import Member
from perdure.shared.protocol.state import Run
from perdure.shared.runtime import read_wall_clock_ms
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import StoreError
from perdure.telemetry.health import HealthMonitor, Role, count_stuck_runs
from perdure.telemetry.server import Response

SHORT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
LONG_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1_800, 10_800, 86_400)
SCRAPE_TIMEOUT_S = 2.0


class MetricsObserver(Observer, Interceptor):
    def __init__(self, registry: CollectorRegistry) -> None:
        def add_histogram(name: str, doc: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"perdure_{name}", doc, labels, registry=registry, buckets=buckets)

        def add_counter(name: str, doc: str) -> Counter:
            return Counter(f"perdure_{name}", doc, ["type"], registry=registry)

        self._calls = add_histogram("client_call_seconds", "Client calls", LONG_BUCKETS, "call")
        self._commits = add_histogram("commit_seconds", "Commits to the store", SHORT_BUCKETS)
        self._waits = add_histogram("task_wait_seconds", "Time in the queue", LONG_BUCKETS, "kind")
        self._runs = add_histogram("run_seconds", "Closed runs", LONG_BUCKETS, "type", "status")
        self._decisions = add_histogram("decision_seconds", "Decision tasks", SHORT_BUCKETS, "type")
        self._cache_misses = add_counter("cold_replays", "Decision tasks that replayed a history")
        self._decision_failures = add_counter("stuck_decisions", "Failed decision tasks")
        self._attempts = add_histogram(
            "activity_seconds", "Activity attempts", LONG_BUCKETS, "type", "outcome"
        )

    def on_commit(self, duration_s: float) -> None:
        self._commits.observe(duration_s)

    def on_dispatch(self, kind: str, queued_s: float) -> None:
        self._waits.labels(kind).observe(queued_s)

    def on_run_closed(self, run: Run) -> None:
        duration_s = (run.closed_ms - run.started_ms) / 1000
        self._runs.labels(run.workflow.name, run.status).observe(duration_s)

    def on_decision_task_finished(
        self, workflow: str, duration_s: float, *, cache_miss: bool, failed: bool
    ) -> None:
        self._decisions.labels(workflow).observe(duration_s)
        if cache_miss:
            self._cache_misses.labels(workflow).inc()
        if failed:
            self._decision_failures.labels(workflow).inc()

    def on_attempt_finished(self, activity: str, outcome: str, duration_s: float) -> None:
        self._attempts.labels(activity, outcome).observe(duration_s)

    async def intercept_request(self, call: RequestCall, proceed: Proceed[RequestCall]) -> Any:
        with self._calls.labels(call.kind).time():
            return await proceed(call)


class MetricsEndpoint:
    def __init__(self, roles: Sequence[Role], health: HealthMonitor) -> None:
        self._loop = asyncio.get_running_loop()
        self._roles = roles  # gains a coordinator when an embedded follower becomes the leader
        self._workers = [role for role in roles if isinstance(role, Worker)]
        self._backlog_gauges: list[Metric] = []
        self._stuck_gauges: list[Metric] = []
        self._scrape_lock = threading.Lock()
        self._registry = registry = CollectorRegistry()
        self.observer = MetricsObserver(registry)
        ready = Gauge("perdure_ready", "1 if /readyz returns 200", registry=registry)
        ready.set_function(lambda: health.check_readiness() is None)
        blocked = Gauge("perdure_loop_blocked_seconds", "Event loop delay", registry=registry)
        blocked.set_function(health.get_blocked_s)

    @property
    def _coordinators(self) -> list[Coordinator]:
        return [role for role in self._roles if not isinstance(role, Member)]

    def handle_scrape(self) -> Response:
        """Runs in a server thread. A blocked loop or a store outage leaves stale gauges."""
        with self._scrape_lock:
            if self._coordinators:
                future = asyncio.run_coroutine_threadsafe(self._refresh_gauges(), self._loop)
                with suppress(TimeoutError, StoreError):
                    future.result(SCRAPE_TIMEOUT_S)
            body = prometheus.generate_latest(self)
        return Response(200, body, prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> list[Metric]:
        metrics = [*self._registry.collect(), *self._backlog_gauges, *self._stuck_gauges]
        if self._workers:
            slot_count = sum(worker.slots for worker in self._workers)
            busy_count = sum(worker.running_count for worker in self._workers)
            metrics += [
                GaugeMetricFamily("perdure_worker_slots", "Activity slots", slot_count),
                GaugeMetricFamily("perdure_worker_busy_slots", "Slots in use", busy_count),
            ]
        # The default registry has the process's and the application's metrics. After
        # `enable_metrics` it also has Perdure's, which must not appear twice.
        names = {metric.name for metric in metrics}
        return metrics + [metric for metric in REGISTRY.collect() if metric.name not in names]

    async def _refresh_gauges(self) -> None:
        self._backlog_gauges = self._build_backlog_gauges()
        store = self._coordinators[0].store
        count = await count_stuck_runs(store, await StoreReader(store).get_shard_count())
        self._stuck_gauges = [GaugeMetricFamily("perdure_stuck_runs", "Stuck runs", count)]

    def _build_backlog_gauges(self) -> list[Metric]:
        now_ms = read_wall_clock_ms()
        # All versions of one type share a series.
        totals: dict[tuple[str, str, str], tuple[int, int, int]] = {}
        blocked_counts: dict[tuple[str, ...], int] = {}
        for coordinator in self._coordinators:
            for entry in coordinator.compute_backlog():
                labels = (entry.route.kind, entry.route.queue, entry.route.name)
                for cause, count in entry.incompatible.items():
                    blocked_counts[*labels, cause] = blocked_counts.get((*labels, cause), 0) + count
                waiting, running, oldest_ms = totals.get(labels, (0, 0, now_ms))
                oldest_ms = min(oldest_ms, entry.oldest_ms or now_ms)
                totals[labels] = (waiting + entry.waiting, running + entry.running, oldest_ms)
        names = ["kind", "queue", "type"]
        queued = GaugeMetricFamily("perdure_backlog_tasks", "Waiting for a slot", labels=names)
        dispatched = GaugeMetricFamily("perdure_running_tasks", "Dispatched tasks", labels=names)
        age = GaugeMetricFamily("perdure_backlog_age_seconds", "The longest wait", labels=names)
        for series, (waiting, running, oldest_ms) in totals.items():
            queued.add_metric(series, waiting)
            dispatched.add_metric(series, running)
            age.add_metric(series, (now_ms - oldest_ms) / 1000)
        doc, names = "Waiting for a build that is not live", [*names, "cause"]
        incompatible = GaugeMetricFamily("perdure_incompatible_tasks", doc, labels=names)
        for cause_series, count in blocked_counts.items():
            incompatible.add_metric(cause_series, count)
        return [queued, dispatched, age, incompatible]
