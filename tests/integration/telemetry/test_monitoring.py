"""Probes and metrics."""

import asyncio
import contextlib
import sys
from dataclasses import replace

import httpx
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from perdure import SettingsError, WorkflowStuck, telemetry, testing
from perdure.engine.backends import open_backend
from perdure.engine.clients import open_client
from perdure.engine.roles import open_coordinator, open_decider, open_worker, run_all_roles
from perdure.shared import hooks
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.runtime import Runtime, Timing
from perdure.telemetry.setup import serve_monitoring
from tests.integration.telemetry import app
from tests.support.managed_process import find_free_port
from tests.support.polling import wait_until
from tests.support.proxy import Proxy

ANY_PORT = Settings(telemetry_port=0)
HTTP = httpx.Client(trust_env=False, verify=False)


def get_response_sync(port, path):
    return HTTP.get(f"http://127.0.0.1:{port}{path}", timeout=30)


async def get_response(port, path):
    return await asyncio.to_thread(get_response_sync, port, path)


async def wait_for_status(port, path, status):
    async def get_matching_body():
        with contextlib.suppress(httpx.ConnectError):
            response = await get_response(port, path)
            return response.text if response.status_code == status else None

    return await wait_until(get_matching_body)


async def scrape_metrics(port):
    families = list(text_string_to_metric_families((await get_response(port, "/metrics")).text))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples]

    def sum_samples(name, **labels):
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"perdure_{name}" and labels.items() <= sample.labels.items()
        )

    return sum_samples


async def test_metrics_record_the_work_of_each_role(services_engine):
    loaded_app = App(app)
    async with (
        open_backend(Settings(**services_engine.settings)) as backend,
        open_coordinator(backend) as coordinator,
        open_decider(backend, loaded_app, ["default"]) as decider,
        open_worker(backend, loaded_app, ["default"], 7, 0) as worker,
        open_client(backend) as client,
        serve_monitoring(ANY_PORT, [coordinator, decider, worker]) as port,
    ):
        await client.run(app.checkout)
        with pytest.raises(WorkflowStuck):
            await client.run(app.buggy)
        waiting = await client.start(app.unserved)
        engrave = {"kind": "activity", "queue": "metal", "type": "engrave"}

        async def has_backlog(count):
            return (await scrape_metrics(port))("backlog_tasks", **engrave) == count

        await wait_until(lambda: has_backlog(3))
        sum_samples = await scrape_metrics(port)
        assert 0 < sum_samples("backlog_age_seconds", **engrave) < 100
        assert sum_samples("stuck_runs") == sum_samples("ready") == 1
        assert sum_samples("stuck_decisions_total", type="buggy") >= 1
        assert sum_samples("run_seconds_count", status="completed") == 2
        assert sum_samples("activity_seconds_count", type="charge", outcome="failed") == 1
        assert sum_samples("activity_seconds_count", outcome="completed") == 2
        assert sum_samples("task_wait_seconds_count", kind="activity") == 3
        assert sum_samples("decision_seconds_count", type="checkout") >= 3
        assert sum_samples("commit_seconds_count") > 5
        assert (sum_samples("worker_slots"), sum_samples("worker_busy_slots")) == (7, 0)
        await waiting.terminate()
        await wait_until(lambda: has_backlog(0))
    assert not hooks.observers


async def test_an_outage_fails_readiness_but_not_liveness(redis_url, amqp_url, namespace):
    with Proxy(redis_url) as store, Proxy(amqp_url) as broker:
        settings = Settings(redis_url=store.url, amqp_url=broker.url, namespace=namespace)
        async with open_backend(settings) as backend:
            timing = Timing(heartbeat_interval_s=0.05, member_timeout_s=0.5, lease_duration_s=0.5)
            backend = replace(backend, runtime=Runtime(timing=timing))
            async with (
                open_coordinator(backend) as coordinator,
                open_worker(backend, App(app), ["default"], 1, 0) as worker,
                serve_monitoring(ANY_PORT, [coordinator]) as coordinator_port,
                serve_monitoring(ANY_PORT, [worker]) as worker_port,
            ):
                for proxy, ports in [
                    (store, [coordinator_port]),
                    (broker, [coordinator_port, worker_port]),
                ]:
                    for port in ports:
                        await wait_for_status(port, "/readyz", 200)
                    proxy.drop_connections(reject_new=True)
                    for port in ports:
                        await wait_for_status(port, "/readyz", 503)
                        assert (await get_response(port, "/healthz")).status_code == 200
                        assert (await scrape_metrics(port))("ready") == 0
                    proxy.restore_connectivity()
                await wait_for_status(worker_port, "/readyz", 200)
                # The synchronous request blocks the event loop until the server responds.
                assert get_response_sync(worker_port, "/healthz").text == "ok\n"
                await worker.drain(0)
                assert "shutting down" in await wait_for_status(worker_port, "/readyz", 503)


async def test_a_service_serves_its_probes(processes):
    port = find_free_port()
    processes.start_coordinator(PERDURE_TELEMETRY_PORT=str(port))
    await wait_for_status(port, "/readyz", 200)
    assert "perdure_stuck_runs 0" in (await get_response(port, "/metrics")).text
    assert (await get_response(port, "/other")).status_code == 404


async def test_probes_work_without_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "perdure.telemetry.metrics", raising=False)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    async with serve_monitoring(ANY_PORT, []) as port:
        assert (await get_response(port, "/healthz")).status_code == 200
        assert "pip install 'perdure[telemetry]'" in await wait_for_status(port, "/metrics", 501)


async def test_the_error_names_a_port_in_use():
    async with serve_monitoring(ANY_PORT, []) as port:
        with pytest.raises(SettingsError, match=f"{port}.*PERDURE_TELEMETRY_PORT"):
            async with serve_monitoring(Settings(telemetry_port=port), []):
                pass
    assert not hooks.observers


async def test_an_application_can_use_its_own_registry():
    stop = telemetry.enable_metrics(registry := CollectorRegistry())
    try:
        async with testing.environment(app) as env:
            await env.client.run(app.shipping)
    finally:
        stop()
    assert registry.get_sample_value("perdure_client_call_seconds_count", {"call": "run"}) == 1


async def test_one_process_with_every_role_exports_the_metrics_of_each(engine):
    port = find_free_port()
    settings = Settings(**engine.settings, telemetry_port=port)
    async with run_all_roles(settings, App(app), drain_timeout_s=0, with_monitoring=True):
        await wait_for_status(port, "/readyz", 200)
        body = (await get_response(port, "/metrics")).text
    assert "perdure_stuck_runs 0" in body and "perdure_worker_slots 100" in body


async def test_a_follower_exports_the_coordinator_metrics_once_it_leads(embedded_engine):
    port = find_free_port()
    settings = Settings(**embedded_engine.settings, telemetry_port=port)
    async with contextlib.AsyncExitStack() as leader:
        await leader.enter_async_context(embedded_engine(app))
        async with run_all_roles(settings, App(app), drain_timeout_s=0, with_monitoring=True):
            assert "perdure_stuck_runs 0" not in (await get_response(port, "/metrics")).text
            await leader.aclose()
            await wait_until(
                lambda: get_response(port, "/metrics"),
                predicate=lambda response: "perdure_stuck_runs 0" in response.text,
            )
