"""Priority across coordinators: each announces its highest queued priority to the others."""

from dataclasses import dataclass, field

from perdure.coordinator.cluster.member_registry import MemberState
from perdure.shared.protocol.messages import PriorityHint
from perdure.shared.protocol.value_types import Route


@dataclass(slots=True)
class PriorityHints:
    timeout_s: float
    is_enabled: bool = False  # no hints are needed until some task has a priority
    _peer_hints: dict[str, tuple[float, PriorityHint]] = field(default_factory=dict)
    _own_hint: PriorityHint = field(default_factory=lambda: PriorityHint(0, []))

    def handle_hint(self, sender: str, hint: PriorityHint, now_s: float) -> None:
        self.is_enabled = True
        last = self._peer_hints.get(sender)
        if last is None or last[1].sequence_number <= hint.sequence_number:
            self._peer_hints[sender] = now_s, hint

    def expire_hints(self, now_s: float) -> None:
        hints = self._peer_hints.items()
        self._peer_hints = {peer: hint for peer, hint in hints if now_s - hint[0] < self.timeout_s}

    def is_preempted(self, member: MemberState, route: Route, priority: int) -> bool:
        """Returns whether a peer has a task of higher priority for the member's next free slot."""
        for _, hint in self._peer_hints.values():
            for peer_route, peer_priority in hint.highest_priorities:
                if peer_priority <= priority:
                    continue
                if peer_route == route:
                    return True
                # A route with its own slot limit may be unable to use the slot.
                capacity = member.find_capacity(peer_route)
                if capacity is not None and capacity.max_slots is None:
                    return True
        return False

    def build_hint(self, priorities: list[tuple[Route, int]], resend: bool) -> PriorityHint | None:
        """Returns None if there is nothing new to announce."""
        if priorities == self._own_hint.highest_priorities and not (resend and priorities):
            return None
        self._own_hint = PriorityHint(self._own_hint.sequence_number + 1, priorities)
        return self._own_hint
