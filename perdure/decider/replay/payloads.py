"""Decodes what a run receives and encodes what it sends, with the same outcome in every replay.

A payload is checked once, in the batch that receives it. If decoding it supplied anything, such as
a default, the completed payload is recorded in a marker, which every replay decodes instead.
Validators and default factories may therefore read the clock, and run without the guard.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure.decider.guard.unguarded import call_unguarded
from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.late_inputs import LATE_INPUT_MARKER_PREFIX
from perdure.decider.replay.pending_decisions import INPUT_MARKER_PREFIX
from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec import get_codec
from perdure.shared.payloads.codec.class_fields import build_field_gaps, compute_digest
from perdure.shared.payloads.codec.scope import DecodeScope, Tolerance, tolerate_all
from perdure.shared.payloads.codec.value_inspection import QUOTED_CLASS_KEY, has_tags
from perdure.shared.payloads.comparison import complete_payload
from perdure.shared.payloads.signature import Arguments, Signature
from perdure.shared.protocol import events as e
from perdure.shared.protocol.decisions import RecordMarker
from perdure.shared.protocol.value_types import FailureInfo

type ResultEvent = e.ActivityTaskCompleted | e.ChildWorkflowExecutionCompleted

# Workflow code can catch a `PayloadError`, so these record where a replay must raise it again.
REJECTED_RESULT_MARKER_PREFIX = f"{INPUT_MARKER_PREFIX}rejected:"
FAILED_CHECK_MARKER_PREFIX = f"{INPUT_MARKER_PREFIX}failed-check:"


class _Source(NamedTuple):
    """A received payload of arguments or of a result."""

    id: int | str  # of its event or its update
    signature: Signature
    payload: str | None
    is_result: bool = False

    @property
    def decode(self) -> Callable[..., Any]:
        return self.signature.decode_result if self.is_result else self.signature.decode_arguments

    def encode(self, value: Any, tolerance: Tolerance) -> str:
        if self.is_result:
            return self.signature.encode_result(value, tolerance)
        args, kwargs = value
        return self.signature.encode_arguments(args, kwargs, tolerance)


def decode_input(
    buffer: DecisionBuffer,
    event: e.WorkflowExecutionStarted | e.WorkflowExecutionSignaled,
    signature: Signature,
) -> Arguments:
    if signature.has_plain_arguments and not has_tags(event.input or ""):
        return signature.decode_arguments(event.input)  # It has no class and no check.
    source, recorded = _Source(event.id, signature, event.input), buffer.recorded_events
    arguments: Arguments
    if recorded is None:
        arguments = _decode_new(buffer, source)
    elif type(event) is e.WorkflowExecutionStarted and _has_rejected_input(recorded):
        arguments = call_unguarded(signature.decode_arguments, event.input)
    else:
        arguments = _decode_recorded(buffer, source, tolerate_all)
    return arguments


def _has_rejected_input(events: Sequence[e.Event]) -> bool:
    last = events[-1] if events else None
    return type(last) is e.WorkflowExecutionFailed and last.failure.type == "PayloadError"


def decode_result(buffer: DecisionBuffer, event: ResultEvent, signature: Signature) -> Any:
    payload = event.result
    if signature.result.codec.is_plain and not has_tags(payload or ""):
        return signature.decode_result(payload)  # It has no class and no check.
    source = _Source(event.id, signature, payload, is_result=True)
    rejection_marker = f"{REJECTED_RESULT_MARKER_PREFIX}{event.id}"
    if buffer.recorded_events is None:
        try:
            return _decode_new(buffer, source)
        except PayloadError:
            buffer.record_marker(rejection_marker)
            raise
    if rejection_marker in buffer.markers:
        return call_unguarded(signature.decode_result, payload)
    return _decode_recorded(buffer, source, partial(_is_tolerated_in_replay, buffer))


def fill_update(
    buffer: DecisionBuffer, update_id: str, signature: Signature, payload: str | None
) -> str | None:
    """Returns the payload for `AcceptUpdate` to record, which makes a marker unnecessary."""
    with suppress(PayloadError):  # The update's validation reports it.
        _decode_new(buffer, _Source(update_id, signature, payload), records_marker=False)
    return buffer.markers.get(f"{INPUT_MARKER_PREFIX}{update_id}", payload)


def decode_accepted_update(
    buffer: DecisionBuffer, update_id: str, signature: Signature, payload: str | None
) -> Arguments:
    source = _Source(update_id, signature, payload)
    arguments: Arguments = _decode_recorded(buffer, source, tolerate_all)
    return arguments


def decode_request(buffer: DecisionBuffer, signature: Signature, payload: str | None) -> Arguments:
    """Decodes the arguments of a query, or those of an update for its validator."""
    source = _Source(0, signature, payload)
    arguments: Arguments = _decode(buffer, source, DecodeScope(), is_new=True)
    return arguments


def report_failure_gaps(buffer: DecisionBuffer, subject: str, failure: FailureInfo) -> None:
    """The attributes of an exception can be tagged objects."""
    failures, scope = [failure], DecodeScope()
    for info in failures:
        failures += [*info.members, *filter(None, [info.cause])]
        if info.details and QUOTED_CLASS_KEY in info.details:
            with suppress(PayloadError):
                call_unguarded(get_codec(Any).decode, info.details, scope=scope)
    buffer.gaps.update(dict.fromkeys(build_field_gaps(subject, scope.unknown)))


def _decode_new(buffer: DecisionBuffer, source: _Source, records_marker: bool = True) -> Any:
    name, markers, scope = f"{INPUT_MARKER_PREFIX}{source.id}", buffer.markers, DecodeScope()
    value = _decode(buffer, source, scope, is_new=True)
    payload = source.payload
    # A constant default is recorded too, so that a deploy can change it.
    may_omit_fields = not source.is_result and payload and "{" in payload
    may_vary = scope.defaulted_keys or scope.has_new_checks
    if name not in markers and (
        may_vary or (may_omit_fields and _has_optional_fields(source.signature))
    ):
        filled = _complete_payload(source, value, scope)
        if filled is None and may_vary:
            return source.decode(payload, scope=DecodeScope())  # The guard checks it instead.
        if filled not in (None, payload):
            markers[name] = filled
    if name in markers:
        payload = markers[name]
        value = call_unguarded(source.decode, payload, scope=DecodeScope(tolerate_all))
        if records_marker:
            buffer.record_marker(name, payload)
    if scope.has_checks:
        buffer.received.add_payload(source.decode, payload)
    return value


def _decode_recorded(buffer: DecisionBuffer, source: _Source, tolerance: Tolerance) -> Any:
    late_name, late_inputs = f"{LATE_INPUT_MARKER_PREFIX}{source.id}", buffer.late_inputs
    payload = buffer.markers.get(f"{INPUT_MARKER_PREFIX}{source.id}", source.payload)
    source = source._replace(payload=late_inputs.payloads.get(late_name, payload))
    value = _decode(buffer, source, scope := DecodeScope(tolerance), is_new=False)
    if scope.defaulted_keys:  # The field was added after the payload was recorded.
        if (filled := _complete_payload(source, value, scope)) is None:
            return source.decode(source.payload, scope=DecodeScope(tolerance))  # with the guard
        if filled != source.payload:
            source = source._replace(payload=late_inputs.add_payload(late_name, filled))
            value = _decode(buffer, source, DecodeScope(tolerance), is_new=False)
    if scope.has_checks:
        buffer.received.add_payload(source.decode, source.payload)
    return value


def _decode(buffer: DecisionBuffer, source: _Source, scope: DecodeScope, is_new: bool) -> Any:
    """Adds the payload's unknown fields to `buffer.gaps`, even if it raises."""
    try:
        return call_unguarded(source.decode, source.payload, scope=scope)
    except PayloadError:
        if not source.is_result:
            buffer.gaps[source.signature.describe_misfit(source.payload)] = None
        raise
    finally:
        if scope.unknown:
            gaps = build_field_gaps(source.signature.name, scope.unknown)
            if not is_new:
                gaps = [replace(gap, is_forbidden=False) for gap in gaps]
            elif not buffer.drops_forbidden_fields and any(gap.is_forbidden for gap in gaps):
                strict = DecodeScope(drops_unknown=False)
                call_unguarded(source.decode, source.payload, scope=strict)  # Raises.
            buffer.gaps.update(dict.fromkeys(gaps))


def _complete_payload(source: _Source, value: Any, scope: DecodeScope) -> str | None:
    encode = partial(source.encode, value)
    return call_unguarded(complete_payload, source.payload, scope, encode, source.decode)


@cache
def _has_optional_fields(signature: Signature) -> bool:
    return any(
        field.default is not MISSING or field.default_factory
        for codec in signature.list_argument_codecs()
        for field in codec.list_declared_fields()
    )


def encode_arguments(
    buffer: DecisionBuffer,
    signature: Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
) -> str:
    if not signature.has_argument_checks:
        return signature.encode_arguments(args, kwargs)
    tolerance = partial(_can_send, buffer)
    return call_unguarded(signature.encode_arguments, args, kwargs, tolerance)


def encode_result(buffer: DecisionBuffer, signature: Signature, value: Any) -> str:
    if not signature.result.codec.check_names:
        return signature.encode_result(value)
    return call_unguarded(signature.encode_result, value, partial(_can_send, buffer))


def _can_send(buffer: DecisionBuffer, check: str, value: Any) -> bool:
    """Tolerates a value that the run received, and in replay a check that did not fail before."""
    name = f"{FAILED_CHECK_MARKER_PREFIX}{compute_digest(check)}"
    is_replay = buffer.recorded_events is not None
    if is_replay and name not in buffer.markers and _is_tolerated_in_replay(buffer, check, value):
        return True
    if buffer.received.has_failure(check, value):
        return True
    if not buffer.loop.read_only and RecordMarker(name) not in buffer.decisions:
        buffer.record_marker(name)
    return False


def _is_tolerated_in_replay(buffer: DecisionBuffer, check: str, value: Any) -> bool:
    """Release 0.1.0 recorded no failures, and allowed no check but pydantic's to read the clock."""
    return buffer.recording_build != "" or check.startswith(("future ", "past "))
