"""A block whose compensations run, in reverse order, if it fails or is cancelled."""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from perdure.decider.errors import ContinueAsNew
from perdure.decider.event_loop.futures import Task
from perdure.decider.event_loop.loop import task_listener
from perdure.decider.guard.unguarded import call_unguarded
from perdure.decider.replay.activities import run_activity
from perdure.decider.replay.exception_analysis import NON_SUPPRESSING
from perdure.decider.replay.execution import get_current_execution
from perdure.decider.replay.open_sagas import OpenSagas
from perdure.decider.replay.payloads import encode_arguments
from perdure.decider.replay.pending_decisions import PendingDecision
from perdure.shared.context_propagation import capture_context, restore_context
from perdure.shared.definitions import ActivityDefinition
from perdure.shared.errors import CompensationFailed
from perdure.shared.payloads.failures import is_run_failure
from perdure.shared.protocol.decisions import RecordMarker
from perdure.shared.protocol.forks import COMPENSATING_MARKER
from perdure.shared.protocol.value_types import RetryPolicy


class Saga:
    """Register each compensation before its step, since a step that fails may have had effects."""

    def __init__(self) -> None:
        self._compensations: list[tuple[str, Callable[[], Any], str | None]] = []  # with a context
        self._tasks: dict[Task, None] = {}  # those created inside the block
        self._is_open = False

    def compensate[**P](self, undo: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """`undo` is an activity, or a function that runs as workflow code."""
        if not self._is_open:
            raise RuntimeError("compensate works only inside `async with workflow.Saga() as saga`")
        if not callable(undo):
            raise TypeError(f"undo must be an activity or a function, got {undo!r}")
        if not isinstance(undo, ActivityDefinition):
            name = getattr(undo, "__name__", type(undo).__name__)
            self._compensations.append((name, partial(undo, *args, **kwargs), capture_context()))
            return
        execution = get_current_execution()
        spec = replace(undo.spec, context=execution.capture_changed_context())
        signature, buffer = undo.signature, execution.buffer
        if spec.retry == RetryPolicy():
            spec = replace(spec, retry=RetryPolicy(attempts=None))
        # Encoded now, so that an invalid argument stops the run before the step, not after it.
        payload = encode_arguments(buffer, signature, args, kwargs)
        buffer.payload_processor.check_size(payload, f"the input of activity {spec.name}")
        call = partial(run_activity, buffer, spec, payload, signature)
        self._compensations.append((spec.name, call, None))

    async def __aenter__(self) -> Self:
        if self._is_open:
            raise RuntimeError("this saga has already been entered")
        main = get_current_execution().main
        self._open_sagas = main.sagas = main.sagas or OpenSagas()
        self._open_sagas.add(self, self._list_compensations, self._tasks)
        self._outer_listener = task_listener.get()
        task_listener.set(self._track_task)
        self._is_open = True
        return self

    def _track_task(self, task: Task) -> None:
        if self._is_open:
            self._tasks[task] = None
            task.add_done_callback(self._tasks.pop)
        if self._outer_listener is not None:
            self._outer_listener(task)

    async def __aexit__(self, _type: object, error: BaseException | None, _tb: object) -> None:
        try:
            task_listener.set(self._outer_listener)
            if error is not None and _requires_compensation(error):
                await self._handle_failure(error)
            else:
                self._is_open = False
                self._compensations.clear()
        finally:
            self._open_sagas.remove(self)

    def _list_compensations(self) -> list[str]:
        return [name for name, *_ in self._compensations]

    async def _handle_failure(self, error: BaseException) -> None:
        self._open_sagas.compensating.add(self)
        # Compensations run in a separate task, so that a cancel of the run cannot interrupt them.
        coroutine = self._run_compensations()
        task = get_current_execution().create_task(coroutine, name="saga", context=Context())
        task.shielded = True
        was_cancelled = False
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                was_cancelled = True
        if failures := task.result():
            if was_cancelled and (current_task := asyncio.current_task()):
                current_task.uncancel()
                current_task.cancel()  # the next await raises the cancel
            reasons = [f"{name}: {failure}" for name, failure in failures]
            failure = CompensationFailed(f"could not compensate with {'; '.join(reasons)}", reasons)
            self._open_sagas.record_failure(failure)
            raise failure from error
        if was_cancelled:
            raise asyncio.CancelledError from error

    async def _run_compensations(self) -> list[tuple[str, BaseException]]:
        # Tasks that `gather` left running must end first, or a compensation could precede its step.
        for task in list(self._tasks):
            if not (task.shielded or task.is_cancelled_by_task()):
                task.cancel()
        while self._tasks:
            await asyncio.wait(list(self._tasks))
        self._is_open = False
        if self._compensations:
            get_current_execution().buffer.add(PendingDecision(RecordMarker(COMPENSATING_MARKER)))
        failures: list[tuple[str, BaseException]] = []
        while self._compensations:
            name, undo, context = self._compensations.pop()
            call_unguarded(restore_context, context)
            try:
                if inspect.isawaitable(result := undo()):
                    await result
            except BaseException as error:
                if not is_run_failure(error):
                    raise
                failures.append((name, error))
        return failures


NON_SUPPRESSING.append(Saga)


def _requires_compensation(error: BaseException) -> bool:
    execution = get_current_execution()
    if execution.evicted or execution.main.discards_compensations():
        return False
    # The block can await a task that is outside it, and that continues as new.
    return is_run_failure(error) or isinstance(error, ContinueAsNew)
