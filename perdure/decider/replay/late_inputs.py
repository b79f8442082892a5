"""Payloads that lack a field with a default factory, because a deploy added it after they arrived.

The first replay that decodes one calls the factory, and the run's next decision records the result
in a marker. A later replay needs that marker before it reads it, so it may have to restart.
"""

from collections.abc import Iterable

from perdure.decider.replay.pending_decisions import INPUT_MARKER_PREFIX
from perdure.shared.protocol.decisions import RecordMarker
from perdure.shared.protocol.events import Event, MarkerRecorded

LATE_INPUT_MARKER_PREFIX = f"{INPUT_MARKER_PREFIX}late:"


class LateInputs:
    __slots__ = ("_event_ids", "payloads", "presets", "unrecorded")

    def __init__(self) -> None:
        self.payloads: dict[str, str | None] = {}  # by marker name, from the history
        self.unrecorded: dict[str, str | None] = {}  # those that this replay completed
        self.presets: dict[str, str | None] = {}  # from another replay, to reproduce its decisions
        self._event_ids: dict[str, int] = {}

    def add_payload(self, name: str, payload: str) -> str | None:
        """Returns the payload that the replay must use."""
        return self.unrecorded.setdefault(name, self.presets.get(name, payload))

    def read_markers(self, events: Iterable[Event]) -> bool:
        """Returns True if the replay has used another payload than one that `events` record."""
        has_conflict = False
        for event in events:
            if type(event) is MarkerRecorded and event.marker_name.startswith(
                LATE_INPUT_MARKER_PREFIX
            ):
                name = event.marker_name
                # A second deploy can add another field, and its marker then replaces the first.
                if event.id > self._event_ids.get(name, 0):
                    self.payloads[name], self._event_ids[name] = event.details, event.id
                    has_conflict |= name in self.unrecorded
        if has_conflict:
            self.unrecorded.clear()
        return has_conflict

    def take_markers(self) -> list[RecordMarker]:
        markers = [RecordMarker(name, payload) for name, payload in self.unrecorded.items()]
        self.payloads |= self.unrecorded
        self.unrecorded = {}
        return markers
