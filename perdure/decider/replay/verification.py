"""The test kit's check that a cached run and a full replay make the same decisions."""

from itertools import zip_longest
from typing import Any

from msgspec.structs import replace

from perdure.decider.errors import NONDETERMINISM, DecisionTaskError
from perdure.decider.replay.pending_decisions import describe_step
from perdure.decider.replay.replayer import Replay
from perdure.decider.replay.stack import find_waiting_locations
from perdure.shared.protocol.decisions import AnyDecision, StartTimer, WriteStream

MAX_ALWAYS_VERIFIED_EVENTS = 512
MAX_EXCERPT_LENGTH = 300


def is_verification_due(previous_event_id: int, event_id: int) -> bool:
    """A long history is verified each time it doubles, which checks its earlier decisions too."""
    has_doubled = event_id.bit_length() > previous_event_id.bit_length()
    return has_doubled or event_id <= MAX_ALWAYS_VERIFIED_EVENTS


def require_equal(replay: Replay, live: list[AnyDecision], replayed: list[AnyDecision]) -> None:
    assert replay.execution is not None
    for first, second in zip_longest(live, replayed):
        if first != second and omit_control(first) != omit_control(second):
            raise DecisionTaskError(
                NONDETERMINISM,
                f"the same history, up to event {replay.last_event_id}, gave "
                f"{_format_decision(first)} and then, replayed, {_format_decision(second)}; "
                "the code depends on something outside the run, such as a global variable",
                find_waiting_locations(replay.execution),
            )


def omit_control(decision: Any) -> Any:
    """`control` has checksums of variables, which may differ if no step depends on them."""
    return replace(decision, control=None) if hasattr(decision, "control") else decision


def _format_decision(decision: AnyDecision | None) -> str:
    if decision is None:
        return "no step"
    if type(decision) is WriteStream:
        chunk = decision.chunk
        return f"a write to stream {chunk.name!r} of {chunk.items[:MAX_EXCERPT_LENGTH]}"
    payload = getattr(decision, "input", None) or getattr(decision, "result", None)
    detail = payload or getattr(getattr(decision, "failure", None), "message", None)
    if type(decision) is StartTimer:
        detail = f"a duration of {decision.start_to_fire_ms} ms"
    return describe_step(decision) + (f" with {detail[:MAX_EXCERPT_LENGTH]}" if detail else "")
