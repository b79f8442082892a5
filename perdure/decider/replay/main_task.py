"""Runs the workflow function, and converts its outcome into the run's close decision."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from types import FrameType
from typing import Any

from msgspec.structs import replace

from perdure.decider.errors import ContinueAsNew, encode_error
from perdure.decider.event_loop.futures import Task
from perdure.decider.guard.unguarded import call_unguarded
from perdure.decider.replay import payloads
from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.deferred_arguments import DeferredArguments
from perdure.decider.replay.handler_tasks import HandlerTasks, current_handler_id
from perdure.decider.replay.interception import WorkflowChains, call_intercepted
from perdure.decider.replay.open_sagas import OpenSagas
from perdure.decider.replay.remaining_tasks import RemainingTasks
from perdure.shared.context_propagation import restore_context
from perdure.shared.definitions import WorkflowDefinition
from perdure.shared.errors import PayloadError
from perdure.shared.payloads.failures import is_run_failure
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol.events import WorkflowExecutionFailed, WorkflowExecutionStarted
from perdure.shared.protocol.value_types import FailureInfo


class MainTask:
    def __init__(
        self, buffer: DecisionBuffer, definition: WorkflowDefinition, chains: WorkflowChains
    ) -> None:
        self.definition = definition
        self.chains = chains
        self.context: str | None = None  # with which the run was started
        self.task: Task | None = None
        self.instance: Any = None  # of a workflow class
        self.sagas: OpenSagas | None = None
        self.handler_tasks = HandlerTasks()
        self.remaining_tasks = RemainingTasks(buffer.loop, self.handler_tasks)
        self._buffer = buffer
        self._continuation: d.ContinueAsNewWorkflowExecution | None = None
        self._deferred_arguments: DeferredArguments | None = None  # if the continuation waits
        self._close_after_cleanup: d.AnyDecision | None = None  # once a continuation is ready
        self._is_waiting = False  # whether `run` has ended, and waits for handlers
        self._is_cancel_requested = False
        self._handler_failure: d.FailWorkflowExecution | None = None

    def start(self, event: WorkflowExecutionStarted, before_run: Callable[[], None] | None) -> None:
        """Runs to the first await. `before_run` is called between `__init__` and `run`."""
        self.task = self._buffer.loop.create_root_task(self._run(event, before_run), "run")
        self._buffer.loop.run_next_callback()

    async def _run(
        self, event: WorkflowExecutionStarted, before_run: Callable[[], None] | None
    ) -> None:
        definition, buffer, loop = self.definition, self._buffer, self._buffer.loop
        function: Any = definition.function
        try:
            try:
                if (context := event.workflow.context) is not None:
                    call_unguarded(restore_context, context)
                    self.context = context
                args, kwargs = payloads.decode_input(buffer, event, definition.signature)
            except PayloadError as error:
                self._reject_input(event, error)
                return
            if (cls := definition.cls) is not None:
                self.instance = cls(*args, **kwargs) if definition.init_takes_arguments else cls()
                function = partial(function, self.instance)
                if before_run is not None:
                    before_run()
                    await asyncio.sleep(0)
            try:
                if chain := self.chains.workflow:
                    name = definition.name
                    value = await call_intercepted(chain, "workflow", name, function, args, kwargs)
                else:
                    value = await function(*args, **kwargs)
                if loop.generators:
                    await self._close_generators()
            except BaseException as error:
                if is_run_failure(error) or _consists_of(error, ContinueAsNew):
                    await self._close_generators()
                if not (_consists_of(error, ContinueAsNew) and self._must_wait()):
                    await self._clean_up_on_error(error)
                    raise
                value = None
            while True:
                if self.handler_tasks.handlers:
                    await self._wait_for_handlers()
                result = self._encode_result(value)
                if self.sagas and not (loop.evicted or self._continuation):
                    await self.sagas.wait_for_compensations(
                        self._handler_failure is not None, cancel_open=loop.rules_version > 1
                    )
                if self._must_wait():  # a signal can arrive during the cleanup
                    continue
                if self._continuation or not self.remaining_tasks.have_cleanup():
                    break
                await self.remaining_tasks.cancel_and_wait()
            if self._continuation:
                self._continue_if_ready()
            else:
                self._close(d.CompleteWorkflowExecution(result))
        except BaseException as error:
            if loop.evicted:
                raise
            loop.handle_uncaught(error)
        finally:
            if self.task and not loop.evicted:
                del loop.tasks[self.task.id]

    async def _close_generators(self) -> None:
        loop = self._buffer.loop
        if loop.rules_version > 1 and not loop.evicted:
            await loop.close_abandoned_generators()

    def _encode_result(self, value: object) -> str | None:
        if self._continuation:
            return None
        result = payloads.encode_result(self._buffer, self.definition.signature, value)
        self._buffer.check_size(result, f"the result of workflow {self.definition.name}")
        return result

    async def _clean_up_on_error(self, error: BaseException) -> None:
        loop = self._buffer.loop
        if is_run_failure(error) and not (loop.evicted or self._close_after_cleanup):
            self._drop_deferred_continuation()
            if not self.discards_compensations():
                await self._clean_up()

    async def _clean_up(self) -> None:
        if self.sagas:
            await self.sagas.wait_for_compensations(cancel_all=True)
        while self.remaining_tasks.have_cleanup():
            await self.remaining_tasks.cancel_and_wait()

    def _reject_input(self, event: WorkflowExecutionStarted, error: PayloadError) -> None:
        """Fails the run, unless earlier code accepted or wrote the input. Then it is a bug."""
        recorded = self._buffer.recorded_events
        has_failed = recorded and type(recorded[-1]) is WorkflowExecutionFailed
        if event.continued_execution_run_id or not (recorded is None or has_failed):
            raise error
        self._close(d.FailWorkflowExecution(FailureInfo("PayloadError", str(error))))

    def close_on_error(self, error: BaseException) -> bool:
        """Handles an uncaught exception. Returns False if its type does not close a run."""
        if _consists_of(error, ContinueAsNew):
            if self._continuation is None:  # a cancel or a failure has superseded it
                return self.task is not asyncio.current_task() or self.close_on_error(
                    asyncio.CancelledError()
                )
            if not self._continue_if_ready():
                self._buffer.loop.conditions[self._continue_if_ready] = None
        elif not is_run_failure(error):
            return False
        elif self.task is not None and self.task is not asyncio.current_task():
            # A signal handler failed. Cancelling `run` lets it clean up before the run fails.
            if self._handler_failure is None:
                self._handler_failure = d.FailWorkflowExecution(encode_error(error))
                self._drop_deferred_continuation()
                self.task.cancel()
        elif _consists_of(error, asyncio.CancelledError):
            self._close(d.CancelWorkflowExecution())
        else:
            self._close(d.FailWorkflowExecution(encode_error(error)))
        return True

    # Waiting for handlers

    def list_awaited_handlers(self) -> tuple[str, ...]:
        """Returns the names of the handlers for which a return or continue-as-new is waiting."""
        is_waiting = self._is_waiting or self._deferred_arguments is not None
        return (
            self.handler_tasks.list_names()
            if is_waiting and not self._buffer.close_decision
            else ()
        )

    def accepts_messages(self) -> bool:
        """A running handler may depend on a later message, so those are handled until it ends."""
        return self._continuation is None or self._must_wait()

    def handle_cancel_request(self) -> None:
        self._is_cancel_requested = True
        if type(self._close_after_cleanup) is d.ContinueAsNewWorkflowExecution:
            self._close_after_cleanup = d.CancelWorkflowExecution()
        self._drop_deferred_continuation()

    def _must_wait(self) -> bool:
        loop = self._buffer.loop
        if not self.handler_tasks.handlers or loop.rules_version == 1:
            return False
        if loop.evicted or self._handler_failure:
            return False
        # A second cancel request has no effect, so nothing could end the wait of a cancelled run.
        if self._is_cancel_requested and not self._continuation:
            return False
        return self.handler_tasks.has_blocking_handler()

    async def _wait_for_handlers(self) -> None:
        def release_if_finished() -> bool:
            if not (future.done() or self._must_wait()):
                future.set_result(None)
            return future.done()

        while self._must_wait():
            future = self._buffer.loop.create_future()
            self._buffer.loop.conditions[release_if_finished] = None
            self._is_waiting = True
            try:
                await future
            except asyncio.CancelledError as error:
                self._is_waiting = False
                await self._clean_up_on_error(error)
                raise
            self._is_waiting = False

    # Continue-as-new

    def encode_continuation_input(self, args: Sequence[Any]) -> str:
        payload = payloads.encode_arguments(self._buffer, self.definition.signature, args)
        self._buffer.check_size(payload, "the input of continue_as_new")
        return payload

    def set_continuation(
        self, decision: d.ContinueAsNewWorkflowExecution, args: Sequence[Any], caller: FrameType
    ) -> None:
        self._require_no_enclosing_saga()
        handler_id = current_handler_id.get()
        self.handler_tasks.continuing.add(handler_id)
        if self._deferred_arguments and handler_id is None:
            return  # `run` must not replace the arguments that an acknowledged message has given
        self._continuation, self._deferred_arguments = decision, None
        if self._must_wait():
            self._deferred_arguments = DeferredArguments(args, self.instance, caller)

    def _require_no_enclosing_saga(self) -> None:
        """Such a saga has neither succeeded nor failed, so either outcome could be wrong."""
        loop, is_replaying = self._buffer.loop, self._buffer.recorded_events is not None
        if self.sagas is None or loop.rules_version == 1 or loop.evicted or is_replaying:
            return
        if names := self.sagas.list_enclosing_compensations(self.task):
            loop.abort(
                "continue_as_new would discard the compensations of an open saga "
                f"({', '.join(dict.fromkeys(names))}); call it after the saga's block",
                "OpenSaga",
            )

    def discards_compensations(self) -> bool:
        """Under rules version 1, nothing compensates once `continue_as_new` has been called."""
        return self._continuation is not None and self._buffer.loop.rules_version == 1

    def keeps_child(self, policy: str) -> bool:
        """Whether a child with this `on_parent_close` outlives the cancel of its awaiting task."""
        is_continuing = type(self._close_after_cleanup) is d.ContinueAsNewWorkflowExecution
        return self.remaining_tasks.is_cancelling and (is_continuing or policy == "abandon")

    def _drop_deferred_continuation(self) -> None:
        if self._deferred_arguments:
            self._continuation = self._deferred_arguments = None
            self.handler_tasks.continuing.clear()

    def _continue_if_ready(self) -> bool:
        """Returns False while the continuation has to wait for a handler."""
        buffer, decision = self._buffer, self._continuation
        if decision is None or buffer.close_decision or self._close_after_cleanup:
            return True
        if self._must_wait():
            return False
        if arguments := self._deferred_arguments:
            if buffer.recorded_events is None:
                buffer.loop.error = buffer.loop.error or arguments.find_lost_change()
            try:
                decision = replace(
                    decision, input=self.encode_continuation_input(arguments.read_values())
                )
            except Exception as error:
                buffer.loop.handle_uncaught(error)
        if self.remaining_tasks.have_cleanup():
            self._close_after_cleanup, self._deferred_arguments = decision, None
            buffer.loop.create_root_task(self._clean_up_and_close(), "continue_as_new", Context())
        else:
            self._close(decision)
        return True

    async def _clean_up_and_close(self) -> None:
        """Runs in its own task, because any task can continue as new, and `run` may have ended."""
        await self._clean_up()
        decision, self._close_after_cleanup = self._close_after_cleanup, None
        assert decision is not None
        self._close(decision)

    def _close(self, decision: d.AnyDecision) -> None:
        buffer = self._buffer
        if self.sagas and self.sagas.failure:
            decision = d.FailWorkflowExecution(encode_error(self.sagas.failure))
        if self._close_after_cleanup is None:
            buffer.close_decision = buffer.close_decision or self._handler_failure or decision
        elif type(decision) is d.FailWorkflowExecution:  # the cleanup of `run` has failed
            self._close_after_cleanup = decision


def _consists_of(error: BaseException, error_type: type[BaseException]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_consists_of(member, error_type) for member in error.exceptions)
    return isinstance(error, error_type)
