"""Dispatches signals, updates and queries to the methods of the workflow instance."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any

from msgspec.structs import replace

from perdure.decider.errors import encode_error
from perdure.decider.guard.unguarded import call_unguarded
from perdure.decider.replay import payloads
from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.handler_tasks import current_handler_id
from perdure.decider.replay.interception import call_intercepted
from perdure.decider.replay.main_task import MainTask
from perdure.decider.replay.pending_decisions import REJECTED_SIGNAL_MARKER_PREFIX, PendingDecision
from perdure.decider.replay.read_only import call_read_only
from perdure.decider.source_locations import list_definition_locations
from perdure.shared.context_propagation import restore_context
from perdure.shared.definitions import Handler
from perdure.shared.errors import PayloadError
from perdure.shared.payloads.failures import is_run_failure
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol.builds import Gap, HandlerKind
from perdure.shared.protocol.events import WorkflowExecutionSignaled
from perdure.shared.protocol.requests import Update
from perdure.shared.protocol.value_types import FailureInfo, SignalData

logger = logging.getLogger("perdure.workflow")

# By request id: the reason why an update is rejected, or None if it is accepted.
type ValidationResults = dict[str, FailureInfo | None]

MAX_REASON_LENGTH = 500
NOT_STARTED = FailureInfo("NotStarted", "the run's code has not started")


class StateMutatedError(Exception):
    """A validator changed the run's state. Its result is kept, for use in a new replay."""


class Handlers:
    def __init__(self, buffer: DecisionBuffer, main: MainTask) -> None:
        self.rejected_signals: list[tuple[int, str]] = []  # event id and reason
        self._buffer, self._loop = buffer, buffer.loop
        self._main, self._definition = main, main.definition
        self._tasks = main.handler_tasks
        self._unhandled_signals: list[SignalData] = []  # for the run after continue-as-new

    def require_signals_finished(self) -> None:
        """Under rules version 1, continue-as-new would lose the effects of a suspended handler."""
        for handler in self._tasks.iter_suspended():
            if handler.kind == "signal":
                self._loop.abort(
                    f"continue_as_new would interrupt the handler of signal {handler.name}; "
                    "await workflow.handlers_finished() first",
                    "UnfinishedHandler",
                )

    def prepare_close(self, decision: d.AnyDecision) -> d.AnyDecision:
        if self._tasks.handlers:
            logger.warning("the run ends while %s is running", ", ".join(self._tasks.list_names()))
        if type(decision) is d.ContinueAsNewWorkflowExecution:
            return replace(decision, unhandled_signals=tuple(self._unhandled_signals))
        return decision

    def _report_unknown(self, kind: HandlerKind, name: str, handlers: dict[str, Handler]) -> str:
        """Returns the error message, which applies only if no other build has the handler."""
        self._buffer.gaps[Gap(kind, name)] = None
        names = ", ".join(sorted(handlers)) or "none"
        return f"{self._definition.name} has no {kind} {name!r} (it has: {names})"

    def _build_context(self, sender_context: str | None) -> Context:
        """The sender's values override the run's. May raise `PayloadError`."""
        context = Context()
        for payload in (self._main.context, sender_context):
            if payload is not None:
                call_unguarded(context.run, restore_context, payload)
        return context

    def _call_read_only[T](
        self,
        handler: Handler,
        payload: str | None,
        sender_context: str | None,
        encode_result: Callable[[Any], T],
    ) -> tuple[T | FailureInfo, bool]:
        try:
            context = self._build_context(sender_context)
        except PayloadError as error:
            return encode_error(error), False
        instance = self._main.instance
        chain = self._main.chains.handler if handler.kind == "query" else None
        return context.run(
            lambda: call_read_only(self._buffer, instance, handler, payload, encode_result, chain)
        )

    def _start_task(
        self, handler: Handler, context: Context, function: Callable[..., Any], *args: Any
    ) -> None:
        coroutine = self._run_task(function, handler, args)
        task = self._loop.create_root_task(coroutine, f"{handler.kind} {handler.name}", context)
        self._tasks.handlers[task] = handler
        self._tasks.unstarted_count += 1

    async def _run_task(self, function: Callable[..., Any], handler: Handler, args: Any) -> None:
        task: Any = asyncio.current_task()
        self._tasks.unstarted_count -= 1
        current_handler_id.set(task.id)
        try:
            await function(handler, *args)
        except asyncio.CancelledError:
            pass
        except BaseException as error:
            if self._loop.evicted:
                raise
            self._loop.handle_uncaught(error)
        if not self._loop.evicted:
            del self._tasks.handlers[task], self._loop.tasks[task.id]

    async def _call_handler(self, handler: Handler, args: Any, kwargs: Any) -> Any:
        function: Any = handler.function
        if chain := self._main.chains.handler:
            function = partial(function, self._main.instance)
            return await call_intercepted(chain, handler.kind, handler.name, function, args, kwargs)
        result = function(self._main.instance, *args, **kwargs)
        return await result if handler.is_async or asyncio.iscoroutine(result) else result

    # Signals

    def handle_signals(self, events: list[WorkflowExecutionSignaled]) -> None:
        buffer, handlers = self._buffer, self._definition.signals
        for event in events:
            rejection_marker = f"{REJECTED_SIGNAL_MARKER_PREFIX}{event.id}"
            if rejection_marker in buffer.markers:
                continue
            try:
                if (handler := handlers.get(event.signal_name)) is None:
                    message = self._report_unknown("signal", event.signal_name, handlers)
                    raise PayloadError(message)
                arguments = payloads.decode_input(buffer, event, handler.signature)
                context = self._build_context(event.context)
            except PayloadError as error:
                if buffer.recorded_events is not None:
                    self._loop.abort(f"event {event.id} is a signal that was handled, but {error}")
                buffer.record_marker(rejection_marker)
                self.rejected_signals.append((event.id, str(error)[:MAX_REASON_LENGTH]))
            else:
                self._start_task(handler, context, self._run_signal, event, arguments)

    async def _run_signal(
        self, handler: Handler, event: WorkflowExecutionSignaled, arguments: Any
    ) -> None:
        if self._main.accepts_messages():
            await self._call_handler(handler, *arguments)
        else:
            self._unhandled_signals.append(
                SignalData(event.signal_name, event.input, event.context)
            )

    # Updates

    def handle_updates(self, updates: Sequence[Update], results: ValidationResults) -> None:
        """Runs each handler to its first await, so that the next validator sees its changes."""
        for update in updates:
            if self._buffer.close_decision is not None:
                return
            request_id, payload = update.request_id, update.input
            if handler := self._definition.updates.get(update.name):
                payload = payloads.fill_update(self._buffer, request_id, handler.signature, payload)
            else:
                message = self._report_unknown("update", update.name, self._definition.updates)
                results[request_id] = FailureInfo("UnknownUpdate", message)
            if request_id not in results:
                results[request_id], mutated = self._validate_update(update, payload)
                if mutated:
                    raise StateMutatedError
            if results[request_id] is None:
                self._accept_update(request_id, update.name, payload, update.context)

    def replay_updates(self) -> None:
        buffer = self._buffer
        while event := buffer.find_next_update():
            if buffer.close_decision is not None:
                return
            self._accept_update(event.update_id, event.name, event.input, event.context)

    def _validate_update(
        self, update: Update, payload: str | None
    ) -> tuple[FailureInfo | None, bool]:
        """Returns the reason for a rejection, and whether the validator changed the run's state."""
        main, handlers = self._main, self._definition.updates
        if not main.accepts_messages():
            return FailureInfo("ContinuingAsNew", "the run is continuing as new; try again"), False
        if main.remaining_tasks.is_cancelling or (main.sagas and main.sagas.is_run_closing):
            return FailureInfo("Closing", "the run is cleaning up, and will then end"), False
        return self._call_read_only(handlers[update.name], payload, update.context, lambda _: None)

    def _accept_update(
        self, update_id: str, name: str, payload: str | None, sender_context: str | None
    ) -> None:
        handlers = self._definition.updates
        if name not in handlers:
            reason = self._report_unknown("update", name, handlers)
            self._loop.abort(f"the history has an accepted update, but {reason}")
        self._buffer.history_bytes += len(payload or "")
        self._buffer.add(PendingDecision(d.AcceptUpdate(update_id, name, payload, sender_context)))
        context = self._build_context(sender_context)
        self._start_task(handlers[name], context, self._run_update, update_id, payload)
        self._loop.run_until_idle()

    async def _run_update(self, handler: Handler, update_id: str, payload: str | None) -> None:
        buffer, signature = self._buffer, handler.signature
        try:
            arguments = payloads.decode_accepted_update(buffer, update_id, signature, payload)
            value = await self._call_handler(handler, *arguments)
        except BaseException as error:
            # The caller of an update that the end of the run interrupts gets `OutcomeUnknown`.
            is_cancel = isinstance(error, asyncio.CancelledError)
            if not is_run_failure(error) or (
                is_cancel and self._main.remaining_tasks.is_cancelling
            ):
                raise
            decision = d.CompleteUpdate(update_id, failure=encode_error(error))
        else:
            result = payloads.encode_result(buffer, signature, value)
            buffer.check_size(result, f"the result of update {handler.name}")
            decision = d.CompleteUpdate(update_id, result)
        pending = PendingDecision(decision)
        buffer.add(pending)
        if pending.locations is not None:  # the handler has returned, so the stack lacks its frame
            pending.locations = list_definition_locations(handler.function)

    # Queries

    def run_query(
        self, name: str, payload: str | None, sender_context: str | None
    ) -> tuple[str | FailureInfo, bool]:
        """Returns the encoded result or a failure, and whether the query changed the state."""
        buffer, instance, handlers = self._buffer, self._main.instance, self._definition.queries
        if name not in handlers:
            message = self._report_unknown("query", name, handlers)
            return FailureInfo("UnknownQuery", message), False
        if instance is None:
            return NOT_STARTED, False

        def encode_result(value: Any) -> str:
            result = payloads.encode_result(buffer, handlers[name].signature, value)
            return buffer.payload_processor.check_size(result, f"the result of query {name}")

        return self._loop.activate(
            self._call_read_only, handlers[name], payload, sender_context, encode_result
        )
