"""Finds the patch markers in a history that the running code does not ask for.

Such code either has deleted the `patched` call and kept the new branch, or predates the call and
takes the old branch. Its steps may be equal for a long time, so a marker also records digests of
the run's simple variables, which tell the two apart at once.
"""

from decimal import Decimal
from enum import Enum
from hashlib import blake2b
from itertools import islice

import msgspec

from perdure.decider.errors import NONDETERMINISM, DecisionTaskError
from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.interception import list_own_await_chain
from perdure.decider.replay.main_task import MainTask
from perdure.decider.replay.pending_decisions import PATCH_MARKER_PREFIX
from perdure.decider.replay.stack import find_waiting_locations
from perdure.decider.source_locations import is_user_code
from perdure.shared.protocol.builds import Gap
from perdure.shared.protocol.decisions import RecordMarker

MAX_VARIABLES = 32
_SIMPLE_TYPES = (bool, int, float, str, Decimal, type(None))

_decode_digests = msgspec.json.Decoder(dict[str, str]).decode


def record_variables(buffer: DecisionBuffer, main: MainTask) -> None:
    """Adds the digests to the patch markers of a new batch, which has just ended."""
    details = None
    for index, decision in enumerate(buffer.decisions):
        if type(decision) is RecordMarker and decision.marker_name.startswith(PATCH_MARKER_PREFIX):
            digests = dict(islice(_hash_variables(buffer, main).items(), MAX_VARIABLES))
            details = details or msgspec.json.encode(digests).decode()
            buffer.decisions[index] = RecordMarker(decision.marker_name, details)


def report_unknown_patches(
    buffer: DecisionBuffer, main: MainTask, patches: dict[str, bool]
) -> None:
    """Adds a gap for each marker of a replayed batch that is not in `patches`."""
    for marker, details in buffer.markers.items():
        name = marker.removeprefix(PATCH_MARKER_PREFIX)
        if name == marker or name in patches or not details:  # release 0.1.0 recorded no details
            continue
        if buffer.is_same_build:
            if buffer.loop.error is not None:
                return  # the code ended before the call
            message = f"the build that recorded the patch {name!r} no longer calls patched() for it"
            raise DecisionTaskError(NONDETERMINISM, message, find_waiting_locations(buffer.loop))
        digests = _hash_variables(buffer, main)
        changed = (
            key for key, old in _decode_digests(details).items() if digests.get(key, old) != old
        )
        buffer.gaps[Gap("patch", name, next(changed, ""), buffer.recording_build)] = None


def _hash_variables(buffer: DecisionBuffer, main: MainTask) -> dict[str, str]:
    """Covers the instance's attributes, and the local variables of each suspended function."""
    values = {
        f"self.{name}": value for name, value in getattr(main.instance, "__dict__", {}).items()
    }
    for task in islice(buffer.loop.tasks.values(), MAX_VARIABLES):
        for frame in list_own_await_chain(task.get_coro()):
            if is_user_code(frame.f_code.co_filename):
                for name, value in frame.f_locals.items():
                    if name not in frame.f_code.co_freevars:
                        values.setdefault(f"{name} in {frame.f_code.co_name}", value)
    return {
        name: blake2b(ascii(value).encode(), digest_size=4).hexdigest()
        for name, value in values.items()
        if type(value) in _SIMPLE_TYPES or issubclass(type(value), Enum)
    }
