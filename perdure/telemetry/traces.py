"""OpenTelemetry spans: a client call, its run as a child span, and the run's attempts below that.

A run can outlive any process, so no process holds its span open. The span id is derived from the
run id, so workers can use it as a parent id, and the coordinator emits the span when the run
closes. Deciders emit no spans, so a replay cannot duplicate any.
"""

import asyncio
import contextvars
import copy
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from opentelemetry import trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context, attach, detach
from opentelemetry.sdk.trace import Tracer as SdkTracer
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure.activity_worker.execution.attempt import CompleteAsync
from perdure.activity_worker.execution.context_propagation import get_current_attempt
from perdure.interceptors import ActivityCall, Interceptor, Proceed, RequestCall, WorkflowCall
from perdure.shared.context_propagation import propagate_context, restore_context
from perdure.shared.errors import PayloadError
from perdure.shared.hooks import Observer, traceparent_var
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import Status

SUBPROCESS_INTERCEPTOR = (__name__, "subprocess_interceptor")
START_KINDS = ("start", "run")
ERROR_STATUSES = (Status.FAILED, Status.TERMINATED, Status.TIMED_OUT)

_propagator, _baggage_propagator = TraceContextTextMapPropagator(), W3CBaggagePropagator()
_baggage = propagate_context(contextvars.ContextVar("perdure.baggage", default=""), hint=str)
_tracestate = propagate_context(contextvars.ContextVar("perdure.tracestate", default=""), hint=str)


class _FixedIdGenerator(RandomIdGenerator):
    def __init__(self, span_id: int) -> None:
        self._span_id = span_id

    def generate_span_id(self) -> int:
        return self._span_id


def _derive_span_id(run_id: str) -> int:
    return int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:8])


def _extract_baggage() -> Context:
    return _baggage_propagator.extract({"baggage": _baggage.get()}, Context())


def _build_parent_context(traceparent: str | None, run_id: str | None) -> Context:
    """Returns the context of the run's span or, without `run_id`, the sender's. It may be empty."""
    carrier = {"traceparent": traceparent or "", "tracestate": _tracestate.get()}
    context = _propagator.extract(carrier, _extract_baggage())
    caller = trace.get_current_span(context).get_span_context()
    if run_id is None or not caller.is_valid:
        return context
    span_id = _derive_span_id(run_id)
    run = SpanContext(caller.trace_id, span_id, True, caller.trace_flags, caller.trace_state)
    return trace.set_span_in_context(NonRecordingSpan(run), context)


def _build_run_parent_context(run: Run) -> Context:
    with suppress(PayloadError):  # A coordinator cannot read what a payload codec has encoded.
        restore_context(run.workflow.context)
    return _build_parent_context(run.workflow.trace, run.parent.run_id if run.parent else None)


@contextmanager
def _inject_context(with_trace: bool) -> Iterator[None]:
    """Sends the current baggage, and possibly the current span, with the calls in the block."""
    carrier: dict[str, str] = {}
    _baggage_propagator.inject(carrier)
    variables: dict[str, contextvars.ContextVar[Any]] = {"baggage": _baggage}
    if with_trace:
        _propagator.inject(carrier)
        variables |= {"traceparent": traceparent_var, "tracestate": _tracestate}
    with ExitStack() as stack:
        for header, variable in variables.items():
            if (value := carrier.get(header, "")) != (variable.get() or ""):
                stack.enter_context(variable.set(value))
        yield


@contextmanager
def _attach_parent_context(is_under_run: bool) -> Iterator[None]:
    attempt = get_current_attempt()
    assert attempt is not None
    task = attempt.task
    token = attach(_build_parent_context(task.trace, task.run_id if is_under_run else None))
    try:
        yield
    finally:
        detach(token)


class SubprocessInterceptor(Interceptor):
    """Continues the trace in an activity's subprocess. The worker creates the attempt's span."""

    async def intercept_activity(self, call: ActivityCall, proceed: Proceed[ActivityCall]) -> Any:
        with _attach_parent_context(is_under_run=False):
            return await proceed(call)

    async def intercept_request(self, call: RequestCall, proceed: Proceed[RequestCall]) -> Any:
        with _inject_context(with_trace=call.kind in START_KINDS):
            return await proceed(call)


subprocess_interceptor = SubprocessInterceptor()


class TracingInterceptor(Observer, Interceptor):
    def __init__(self, provider: TracerProvider | None) -> None:
        self._provider = provider
        self._tracer = trace.get_tracer("perdure", tracer_provider=provider)

    async def intercept_request(self, call: RequestCall, proceed: Proceed[RequestCall]) -> Any:
        name = f"{call.kind} {call.name}".rstrip()
        attributes = {"perdure.workflow_id": call.info.workflow_id}
        with (
            self._tracer.start_as_current_span(name, None, SpanKind.CLIENT, attributes),
            _inject_context(with_trace=call.kind in START_KINDS),
        ):
            return await proceed(call)

    async def intercept_workflow(self, call: WorkflowCall, proceed: Proceed[WorkflowCall]) -> Any:
        if _baggage.get():  # A run and each handler have a context of their own.
            attach(_extract_baggage())
        return await proceed(call)

    intercept_handler = intercept_workflow

    async def intercept_activity(self, call: ActivityCall, proceed: Proceed[ActivityCall]) -> Any:
        info = call.info
        attributes: dict[str, str | int] = {
            "perdure.workflow_id": info.workflow_id,
            "perdure.run_id": info.run_id,
            "perdure.queue": info.queue,
            "perdure.activity_id": info.activity_id,
            "perdure.attempt": info.attempt,
        }
        name, outcome = f"activity {info.activity}", "completed"
        with (
            _attach_parent_context(is_under_run=True),
            self._tracer.start_as_current_span(name, None, SpanKind.CONSUMER, attributes) as span,
            _inject_context(with_trace=True),  # for a subprocess
        ):
            try:
                return await proceed(call)
            except (CompleteAsync, asyncio.CancelledError) as error:
                outcome = "deferred" if isinstance(error, CompleteAsync) else "cancelled"
                raise
            except BaseException as error:  # The SDK sets the status only for an `Exception`.
                outcome = "failed"
                span.set_status(StatusCode.ERROR, type(error).__name__)
                raise
            finally:
                span.set_attribute("perdure.outcome", outcome)

    def on_run_closed(self, run: Run) -> None:
        # `_tracer` is only a proxy if it was created before the global provider was set.
        tracer = trace.get_tracer("perdure", tracer_provider=self._provider)
        if run.workflow.trace is None or not isinstance(tracer, SdkTracer):
            return
        tracer = copy.copy(tracer)
        tracer.id_generator = _FixedIdGenerator(_derive_span_id(run.run_id))
        span = tracer.start_span(
            f"workflow {run.workflow.name}",
            contextvars.Context().run(_build_run_parent_context, run),
            SpanKind.SERVER,
            {
                "perdure.workflow_id": run.workflow_id,
                "perdure.run_id": run.run_id,
                "perdure.queue": run.workflow.queue,
                "perdure.status": run.status.value,
            },
            start_time=run.started_ms * 1_000_000,
        )
        if run.status in ERROR_STATUSES:
            span.set_status(StatusCode.ERROR, run.status.value)
        span.end(run.closed_ms * 1_000_000)
