"""Compares one decision with the event that recorded it.

The build that recorded an event must reproduce all of its values. Another build may change options,
durations, tags, the run's outcome and the fields of a value, as `docs/versioning.md` lists.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import msgspec

from perdure.decider.guard.unguarded import call_unguarded
from perdure.decider.replay.pending_decisions import PendingDecision, describe_step
from perdure.shared.payloads.codec import to_plain
from perdure.shared.payloads.comparison import has_same_arguments
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol import events as e
from perdure.shared.protocol.value_types import FailureInfo

MAX_EXCERPT_LENGTH = 120
_PAYLOAD_FIELDS = ("input", "result", "details")
_OPTION_FIELDS: tuple[str, ...] = ("start_to_fire_ms", "tags", "attributes", "on_parent_close")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SET_TEXT = re.compile(r"\{([^{}]*)\}")


class Recorder(Enum):
    """Which code recorded the batch that is being replayed."""

    SAME_BUILD = auto()
    OTHER_BUILD = auto()
    RELEASE_0_1 = auto()


def get_advice(recorder: Recorder) -> str:
    if recorder is Recorder.SAME_BUILD:
        return (
            "the same build recorded it, so the code depends on something outside the run, such as "
            "a global variable, os.environ or the order of a set"
        )
    return "restore the code, or put the change behind workflow.patched()"


def format_mismatch(event: e.Event, expected: str, actual: str) -> str:
    return (
        f"the code no longer matches event {event.id} ({event.type}): expected {expected}, "
        f"got {actual}"
    )


def find_mismatch(event: Any, pending: PendingDecision, recorder: Recorder) -> str | None:
    """Returns an error message if the decision differs from the one that `event` recorded."""
    decision: Any = pending.decision
    expected, actual = describe_step(event), describe_step(decision)
    if expected != actual:
        return format_mismatch(event, expected, actual)
    for old, new in _iter_differences(event, decision, pending.signature, recorder):
        length = min(len(old), len(new))
        first_difference = next((i for i in range(length) if old[i] != new[i]), length)
        start = max(0, first_difference - MAX_EXCERPT_LENGTH // 2)
        old, new = _format_excerpt(old, start), _format_excerpt(new, start)
        return format_mismatch(event, f"{expected} with {old}", f"{actual} with {new}")
    return None


def normalize_json(payload: str | None) -> str | None:
    """Returns equal text for payloads that differ only in whitespace or in the order of keys."""
    try:
        return (
            payload and msgspec.json.encode(msgspec.json.decode(payload), order="sorted").decode()
        )
    except ValueError, RecursionError:
        return payload


def _iter_differences(
    event: Any, decision: Any, signature: Signature | None, recorder: Recorder
) -> Iterator[tuple[str, str]]:
    """Yields the recorded and the new text of each value that must not have changed."""
    old: Any
    new: Any
    if (old := getattr(event, "signal_name", None)) and old != decision.signal_name:
        yield f"name {old}", f"name {decision.signal_name}"
    for field in _PAYLOAD_FIELDS:
        new = getattr(decision, field, None)
        old = getattr(event, field, new)  # the event of a rejected decision has no input
        if old == new or normalize_json(old) == normalize_json(new):
            continue
        if recorder is Recorder.SAME_BUILD:
            is_allowed = False
        elif type(event) is e.WorkflowUpdateCompleted and recorder is Recorder.OTHER_BUILD:
            is_allowed = _is_same_result(to_plain(old), to_plain(new))
        elif signature and old and new:
            is_allowed = call_unguarded(has_same_arguments, signature, old, new)
        else:
            is_allowed = True
        if not is_allowed:
            yield str(old), str(new)
    if recorder is not Recorder.SAME_BUILD:
        return
    if old := getattr(event, "failure", None):
        old, new = _normalize_failure(old), _normalize_failure(decision.failure)
        if old != new:
            yield old, new
    comparisons = [(event, decision, _OPTION_FIELDS)]
    for field in ("activity", "workflow"):
        if spec := getattr(event, field, None):
            # The coordinator sets the other fields of a continuation.
            is_continuation = type(event) is e.WorkflowExecutionContinuedAsNew
            names = ("queue", "tags") if is_continuation else spec.__struct_fields__
            comparisons.append((spec, getattr(decision, field), names))
    for recorded, current, names in comparisons:
        for name in names:
            new = getattr(current, name, None)
            if (old := getattr(recorded, name, new)) != new:
                yield f"{name}={old!r}", f"{name}={new!r}"


def _is_same_result(old: Any, new: Any) -> bool:
    """Allows another type, added or removed fields, and the order that `sorted` gives a list."""
    match old, new:
        case dict(), dict():
            has_same_fields = old.keys() <= new.keys() or new.keys() <= old.keys()
            return has_same_fields and all(_is_same_result(old[k], new[k]) for k in old if k in new)
        case list(), list():
            return len(old) == len(new) and (
                all(map(_is_same_result, old, new, strict=True))
                or sorted(map(repr, old)) == sorted(map(repr, new))
            )
    if type(old) is type(new):
        return bool(old == new)
    old_strings, new_strings = set(_iter_strings(old)), set(_iter_strings(new))
    return old_strings <= new_strings or new_strings <= old_strings


def _iter_strings(data: Any) -> Iterator[str]:
    if type(data) is str:
        yield data
    elif type(data) in (list, dict):
        for item in data.values() if type(data) is dict else data:
            yield from _iter_strings(item)


def _normalize_failure(failure: FailureInfo) -> str:
    """Omits what a `repr` makes differ between processes: addresses, and the order of a set."""
    text = f"{failure.type}: {failure.message} {normalize_json(failure.details) or ''}".rstrip()
    text = _ADDRESS.sub("", text)
    return _SET_TEXT.sub(lambda match: f"{{{', '.join(sorted(match[1].split(', ')))}}}", text)


def _format_excerpt(text: str, start: int) -> str:
    end = start + MAX_EXCERPT_LENGTH
    return "..." * (start > 0) + text[start:end] + "..." * (len(text) > end)
