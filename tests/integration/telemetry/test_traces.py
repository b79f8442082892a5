import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import baggage, context, propagate
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from perdure import WorkflowFailed, activity, telemetry, testing, workflow
from tests.integration.telemetry import app
from tests.integration.worker import subprocess_activities
from tests.support.polling import wait_until
from tests.support.processes import CHECKOUT


@pytest.fixture
def tracing():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    stop = telemetry.enable_tracing(provider)
    yield provider.get_tracer("test"), exporter.get_finished_spans
    stop()


def list_span_edges(spans):
    """Returns the name of each span with the name of its parent."""
    assert len({span.context.trace_id for span in spans}) == 1
    names = {span.context.span_id: span.name for span in spans}
    return sorted((span.name, names[span.parent.span_id]) for span in spans if span.parent)


async def test_one_trace_contains_every_span_and_replay_adds_none(tracing):
    tracer, get_spans = tracing
    async with testing.environment(app) as env:  # which replays every decision
        with tracer.start_as_current_span("request"):
            handle = await env.client.start(app.checkout)
        await handle.result()
    assert list_span_edges(get_spans()) == [
        ("activity charge", "workflow checkout"),
        ("activity charge", "workflow checkout"),
        ("activity pack", "workflow shipping"),
        ("start checkout", "request"),
        ("workflow checkout", "start checkout"),
        ("workflow shipping", "workflow checkout"),
    ]
    attempts = [span for span in get_spans() if span.name == "activity charge"]
    assert [span.status.is_ok for span in attempts] == [False, True]


async def test_continued_runs_and_an_activitys_own_spans_join_the_trace(tracing, engine):
    tracer, get_spans = tracing

    @activity.define
    def query() -> None:
        tracer.start_span("select").end()

    @workflow.define
    async def continue_once(first: bool) -> None:
        if first:
            workflow.continue_as_new(False)
        await query()

    async with engine(query, continue_once) as client:
        await client.run(continue_once, True)
        await wait_until(lambda: len(get_spans()) == 5)
    assert list_span_edges(get_spans()) == [
        ("activity query", "workflow continue_once"),
        ("select", "activity query"),
        ("workflow continue_once", "run continue_once"),
        ("workflow continue_once", "run continue_once"),
    ]


async def test_a_failure_in_a_subprocess_marks_its_spans(tracing, embedded_engine):
    @workflow.define
    async def parse() -> None:
        await subprocess_activities.raise_failure()

    async with embedded_engine(subprocess_activities, parse) as client:
        with pytest.raises(WorkflowFailed):
            await client.run(parse)
    failed = {span.name for span in tracing[1]() if not span.status.is_ok}
    assert failed >= {"activity raise_failure", "workflow parse"}


async def test_a_run_that_is_not_sampled_emits_no_spans(tracing):
    unsampled = TracerProvider(sampler=ALWAYS_OFF).get_tracer("test")
    async with testing.environment(app) as env:
        with unsampled.start_as_current_span("request"):
            assert await env.client.run(app.checkout) == "done"
    assert not tracing[1]()


def run_checkout(tmp_path, *python_options, **env):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PERDURE_", "OTEL_"))
    }
    command = ["run", f"{app.__name__}:checkout", "--db", tmp_path / "perdure.db"]
    process = subprocess.run(
        [sys.executable, *python_options, "-m", "perdure", *command],
        env=inherited | env,
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert process.stdout == '"done"\n'
    return process.stderr


def test_the_command_line_exports_over_otlp(tmp_path):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        run_checkout(tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    spans = [span for batch in received for scope in batch.scope_spans for span in scope.spans]
    assert len({span.trace_id for span in spans}) == 1
    assert {"workflow checkout", "activity pack"} <= {span.name for span in spans}
    assert "perdure-run" in str(received[0].resource)


def test_disabled_telemetry_imports_no_library(tmp_path):
    imports = run_checkout(tmp_path, "-Ximporttime")
    assert "perdure.telemetry" in imports
    assert "opentelemetry" not in imports and "prometheus" not in imports


@pytest.mark.parametrize("is_process", [False, True])
async def test_baggage_and_tracestate_reach_a_workflow_and_its_activities(tracing, is_process):
    _, get_spans = tracing
    definition = app.read_trace_in_process if is_process else app.read_trace

    @workflow.define
    async def read_both() -> list:
        return [baggage.get_baggage("plan"), await definition()]

    traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
    headers = {"traceparent": traceparent, "tracestate": "vendor=1", "baggage": "plan=gold"}
    async with testing.environment(read_both, definition) as env:
        token = context.attach(propagate.extract(headers))
        handle = await env.client.start(read_both)
        context.detach(token)
        in_workflow, in_activity = await handle.result()
    [span] = [span for span in get_spans() if span.name.startswith("activity")]
    assert in_workflow == "gold"
    assert in_activity == ["gold", "vendor=1", span.context.span_id]
    assert [span.context.trace_state.to_header() for span in get_spans()] == ["vendor=1"] * 3
