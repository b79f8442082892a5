"""Calls an activity function, and converts its return value or exception to an `AttemptOutcome`."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from types import TracebackType
from typing import Any, Literal

from msgspec import Struct, structs

from perdure.activity_worker.execution.attempt import Attempt, CompleteAsync
from perdure.activity_worker.execution.attempt_info import Info, build_info
from perdure.activity_worker.execution.context_propagation import attempt_var
from perdure.shared.context_propagation import restore_context
from perdure.shared.errors import Failure, PayloadError
from perdure.shared.interception import FunctionCall, Proceed
from perdure.shared.payloads.codec import unset
from perdure.shared.payloads.codec.scope import DecodeScope, ReceivedPayloads, tolerate_all
from perdure.shared.payloads.comparison import complete_payload
from perdure.shared.payloads.failures import encode_failure, summarize_failure
from perdure.shared.payloads.signature import Arguments
from perdure.shared.protocol.builds import Gap, GapPolicy
from perdure.shared.protocol.retries import can_retry
from perdure.shared.protocol.value_types import FailureInfo, Payload
from perdure.shared.tracebacks import FrameLocation

logger = logging.getLogger("perdure")

HIDDEN_MODULES = ("perdure.activity_worker.execution.", "perdure.telemetry.")  # in a traceback
OUTCOME_ATTRIBUTE = "__outcome__"  # of an exception that stands for a subprocess's outcome

type CoroutineRunner = Callable[[Coroutine[Any, Any, Any]], Any]


class AttemptOutcome(Struct, tag=True, frozen=True, gc=False):
    status: Literal["completed", "failed", "cancelled", "deferred", "incompatible"]
    result: Payload | None = None
    failure: FailureInfo | None = None
    gaps: tuple[Gap, ...] = ()
    error_locations: list[FrameLocation] | None = None  # from a subprocess, of an error to log
    completed_input: Payload | None = None


async def call_async(attempt: Attempt) -> AttemptOutcome:
    attempt_var.set(attempt)
    try:
        if isinstance(arguments := _decode_task(attempt), AttemptOutcome):
            return arguments
        function = attempt.activity.definition.function
        return _convert_result(attempt, await _call_function(function, arguments))
    except BaseException as error:
        return convert_exception(attempt, error)


def call_sync(attempt: Attempt, run_coroutine: CoroutineRunner) -> AttemptOutcome:
    """`run_coroutine` blocks until the event loop of async activities has run its argument."""
    attempt_var.set(attempt)
    try:
        if attempt.cancelled:
            return AttemptOutcome("cancelled")
        if isinstance(arguments := _decode_task(attempt), AttemptOutcome):
            return arguments
        function = attempt.activity.definition.function
        return _convert_result(attempt, call_blocking(attempt, function, arguments, run_coroutine))
    except BaseException as error:
        return convert_exception(attempt, error)


async def call_intercepted(
    attempt: Attempt, call_function: Proceed[FunctionCall[Info]]
) -> AttemptOutcome:
    attempt_var.set(attempt)
    try:
        if isinstance(arguments := _decode_task(attempt), AttemptOutcome):
            return arguments
        definition, info, (args, kwargs) = (
            attempt.activity.definition,
            build_info(attempt),
            arguments,
        )
        assert definition.function is not None
        call = FunctionCall(
            "activity", definition.name, tuple(args), dict(kwargs), info, definition.function
        )
        result = await attempt.activity.interceptors.run(call, call_function)
        return _convert_result(attempt, result)
    except BaseException as error:
        return convert_exception(attempt, error)


def convert_exception(attempt: Attempt, error: BaseException) -> AttemptOutcome:
    if _contains_only(error, CompleteAsync):
        return AttemptOutcome("deferred")
    if attempt.gaps:
        return AttemptOutcome("incompatible", gaps=attempt.gaps)
    if attempt.cancelled and _contains_only(error, asyncio.CancelledError):
        return AttemptOutcome("cancelled")
    failure = encode_failure(_strip_worker_frames(error))
    if (outcome := vars(error).get(OUTCOME_ATTRIBUTE)) is not None:
        failure = outcome.failure
    elif isinstance(error, Failure):
        attempt.unlogged_error = None
    else:
        attempt.unlogged_error = error, copy_context()
    if attempt.claim_id:
        failure = structs.replace(failure, retryable=False)
    return AttemptOutcome("failed", failure=failure)


def log_failure(attempt: Attempt, outcome: AttemptOutcome) -> None:
    """Logs in the attempt's context. Only the activity's final failure is an error."""
    unlogged, attempt.unlogged_error = attempt.unlogged_error, None
    if unlogged is None or outcome.failure is None:
        return
    task, (error, context) = attempt.task, unlogged
    args = task.attempt, task.activity.name, summarize_failure(outcome.failure)
    ids = {"workflow_id": task.task_token.workflow_id, "run_id": task.run_id}
    extra = ids | {"activity": task.activity.name, "attempt": task.attempt}
    if attempt.cancelled or can_retry(task.activity, outcome.failure, task.failure_count):
        context.run(logger.warning, "attempt %d of activity %r failed: %s", *args, extra=extra)
    else:
        message = "attempt %d of activity %r failed: %s; it is not retried"
        context.run(logger.error, message, *args, exc_info=error, extra=extra)


def _contains_only(error: BaseException, error_type: type[BaseException]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(error_type)[1] is None
    return isinstance(error, error_type)


def _strip_worker_frames(error: BaseException) -> BaseException:
    kept, traceback = [], error.__traceback__
    while traceback is not None:
        if not str(traceback.tb_frame.f_globals.get("__name__")).startswith(HIDDEN_MODULES):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return BaseException.with_traceback(error, traceback)


def _decode_task(attempt: Attempt) -> Arguments | AttemptOutcome:
    """Restores the context, and returns the arguments.

    Returns an outcome if the coordinator must first decide whether this build may go on, or must
    first store the input with the values of its default factories.
    """
    task, signature = attempt.task, attempt.activity.definition.signature
    if task.activity.context is not None:
        restore_context(task.activity.context)
    input, is_external, scope = task.input, task.domain is not None, DecodeScope()
    if task.completed_input is not None:
        input, is_external = task.completed_input, False
        attempt.task = structs.replace(task, input=input, completed_input=None)
    gaps: list[Gap] = []
    try:
        arguments = signature.decode_arguments(input, is_external, gaps=gaps, scope=scope)
    except PayloadError:
        if task.gap_policy is not GapPolicy.REPORT:
            raise
        gaps.append(signature.describe_misfit(input))
    if gaps and task.gap_policy is GapPolicy.REPORT:
        return AttemptOutcome("incompatible", gaps=tuple(gaps))
    if gaps and task.gap_policy is GapPolicy.STRICT:  # It raises if a class forbids the field.
        arguments, scope.unknown = signature.decode_arguments(input, is_external), []
    if scope.defaulted_keys and (completed := _complete_input(attempt, arguments, scope)):
        return AttemptOutcome("incompatible", completed_input=completed)
    return arguments


def _complete_input(attempt: Attempt, arguments: Arguments, scope: DecodeScope) -> Payload | None:
    """Returns None if there is nothing to store. Raises if a retry would get other values."""
    task, signature = attempt.task, attempt.activity.definition.signature
    encode = partial(signature.encode_arguments, *arguments)
    completed = complete_payload(task.input, scope, encode, signature.decode_arguments)
    if completed is not None:
        signature.decode_arguments(completed, scope=(new_scope := DecodeScope(tolerate_all)))
        return completed if new_scope.defaulted_keys < scope.defaulted_keys else None
    is_from_fork_source = not task.idempotency_key.startswith(task.run_id)
    if task.attempt > 1 or is_from_fork_source:
        raise PayloadError(
            f"the input of {signature.name} lacks {', '.join(sorted(scope.defaulted_keys))} and "
            "cannot be stored with the default factory's value, so each attempt would get another; "
            "pass the field, or give it a constant default"
        )
    return None


def _call_function(function: Any, arguments: Arguments) -> Any:
    return function(*arguments[0], **arguments[1])


def call_blocking(
    attempt: Attempt, function: Any, arguments: Arguments, run_coroutine: CoroutineRunner
) -> Any:
    """Awaits a result that is awaitable, as from a `def` wrapper around an `async def`."""
    value = _call_function(function, arguments)
    if not inspect.isawaitable(value):
        return value
    result, error = run_coroutine(_await_result(attempt, value))
    if error is not None:
        raise error
    return result


async def _await_result(
    attempt: Attempt, value: Awaitable[Any]
) -> tuple[Any, BaseException | None]:
    """Returns the exception, because a future would replace a `CancelledError`."""
    task = asyncio.current_task()
    assert task is not None
    attempt.awaits_result, attempt.interrupt = True, task.cancel
    try:
        if not attempt.cancelled:
            return await value, None
        if inspect.iscoroutine(value):
            value.close()
        return None, asyncio.CancelledError()
    except BaseException as error:
        return None, error


def _convert_result(attempt: Attempt, value: object) -> AttemptOutcome:
    definition, payload_processor = attempt.activity.definition, attempt.activity.payload_processor
    signature, tolerance = definition.signature, None
    if signature.result.codec.check_names:  # The result may contain a part of the input.
        received = ReceivedPayloads()
        received.add_payload(signature.decode_arguments, attempt.task.input)
        tolerance = received.has_failure
    result = signature.encode_result(value, tolerance)
    if attempt.task.domain is not None:  # An SWF decider expects the model's JSON, unwrapped.
        result, _ = unset.split_envelope(result)
    payload_processor.check_size(result, f"the result of activity {definition.name}")
    return AttemptOutcome("completed", result)
