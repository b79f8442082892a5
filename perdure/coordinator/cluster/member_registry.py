"""The deciders, workers and SWF endpoints that this coordinator knows, and their assignments."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from perdure.coordinator.internal_messages import TaskLost
from perdure.shared.protocol.messages import MemberHeartbeat, SlotUpdate
from perdure.shared.protocol.value_types import ANY_QUEUE, Route, TaskToken
from perdure.shared.runtime import Timing

logger = logging.getLogger("perdure")

# After an outage, members get this many extra heartbeat intervals to reconnect.
RECONNECT_GRACE_HEARTBEATS = 3
MIN_OMISSIONS_TO_LOSE = 2  # later heartbeats that must also omit a task
MIN_SIDECAR_HEARTBEATS_TO_BLOCK = 2
MIN_MISSED_HEARTBEATS_IF_SILENT = 2
MAX_REMOVED_MEMBERS = 1_000
# A decider runs one task at a time, so beyond this many, another process would finish one sooner.
LOCAL_DECIDER_SLOTS = 64


@dataclass(slots=True, eq=False)
class RouteCapacity:
    """One member's slots for one route."""

    member: MemberState
    route: Route
    max_slots: int | None
    used_slots: int = 0
    is_full: bool = False  # the member rejected a task, and has not reported free capacity since


@dataclass(slots=True, eq=False)
class Assignment:
    task_token: TaskToken
    route: Route
    sent_s: float
    size_bytes: int = 0
    crash_count: int = 0
    capacity: RouteCapacity | None = None
    holds_slot: bool = True  # a poller's claim frees the slot before the assignment ends
    is_cancelling: bool = False  # `CancelAttempt` is resent until the assignment ends
    is_first_decision: bool = False


@dataclass(slots=True, eq=False)
class MemberState:
    address: str
    heartbeat: MemberHeartbeat | None = None  # None if it is known only from stored assignments
    final_heartbeat: MemberHeartbeat | None = None  # if it was removed before those were loaded
    build: str = ""
    local_slots: int = 0  # for a member of this node: the slots that are preferred to any other
    is_poller: bool = False  # an SWF endpoint, which passes tasks on to its pollers
    slots: int = 0
    capacities: list[RouteCapacity] = field(default_factory=list)
    has_slot_updates: bool = False  # so `capacities` may differ from its heartbeat
    assignments: dict[int, Assignment] = field(default_factory=dict)  # by nonce
    used_slots: int = 0
    assigned_bytes: int = 0
    is_blocked: bool = False
    missed_heartbeats: int = 0
    last_seen_s: float = 0.0
    sidecar_heartbeat_count: int = 0  # since the member's own last message
    received_sequence_number: int = 0  # of its latest heartbeat, which may still be in the inbox
    # For each nonce that its heartbeats omit: the time and `received_sequence_number` at the first.
    unlisted_since: dict[int, tuple[float, int]] = field(default_factory=dict)
    pending_acks: list[int] = field(default_factory=list)

    def add_assignment(self, assignment: Assignment) -> None:
        self.assignments[assignment.task_token.nonce] = assignment
        self.assigned_bytes += assignment.size_bytes
        self.used_slots += 1
        if assignment.capacity is not None:
            assignment.capacity.used_slots += 1

    def free_slot(self, assignment: Assignment) -> None:
        if assignment.holds_slot:
            assignment.holds_slot = False
            self.assigned_bytes -= assignment.size_bytes
            self.used_slots -= 1
            if assignment.capacity is not None:
                assignment.capacity.used_slots -= 1

    def find_capacity(self, route: Route) -> RouteCapacity | None:
        matches = (capacity for capacity in self.capacities if capacity.route.can_serve(route))
        return next(matches, None)

    def clear_full_flags(self) -> None:
        for capacity in self.capacities:
            capacity.is_full = False


class MemberRegistry:
    def __init__(self, timing: Timing, is_local: Callable[[str], bool] = lambda _: False) -> None:
        self.members: dict[str, MemberState] = {}
        self.version = 0  # incremented whenever any member's routes change
        self.unsent_since_s = math.inf  # a task assigned since then may still wait for its commit
        self._timing = timing
        self._is_local = is_local
        self._capacities: dict[tuple[str, str], list[RouteCapacity]] = {}  # by kind and queue
        self._capacities_version = 0
        # The last heartbeat and `last_seen_s` of each member that has stopped or crashed.
        self._removed: dict[str, tuple[MemberHeartbeat | None, float]] = {}

    def restore_assignment(self, address: str, assignment: Assignment) -> None:
        """Adds a stored assignment. Its member may have crashed together with the last owner."""
        member = self.members.get(address)
        if member is None:
            member = self.members[address] = MemberState(address)
            if address in self._removed:  # it expires at the next check
                member.final_heartbeat, member.last_seen_s = self._removed[address]
                timing = self._timing
                member.missed_heartbeats = math.ceil(
                    timing.discovery_timeout_s / timing.heartbeat_interval_s
                )
        if member.heartbeat or member.final_heartbeat:  # `sent_s` is by another machine's clock
            assignment.sent_s = min(assignment.sent_s, member.last_seen_s)
        assignment.capacity = member.find_capacity(assignment.route)
        member.add_assignment(assignment)

    def is_silent(self, address: str) -> bool:
        member = self.members[address]
        if member.heartbeat is None:
            return not self._has_departed(address)
        return member.missed_heartbeats >= MIN_MISSED_HEARTBEATS_IF_SILENT

    def record_message(self, address: str, now_s: float) -> None:
        if member := self.members.get(address):
            member.missed_heartbeats, member.last_seen_s = min(member.missed_heartbeats, 0), now_s
            member.sidecar_heartbeat_count = 0
        elif address in self._removed and not self._has_departed(address):
            del self._removed[address]

    def record_heartbeat_arrival(self, address: str, sequence_number: int) -> None:
        if member := self.members.get(address):
            member.received_sequence_number = max(member.received_sequence_number, sequence_number)

    def record_sidecar_heartbeat(self, address: str, now_s: float) -> MemberState | None:
        """A member that is alive but sends nothing gets no tasks until its own next heartbeat."""
        if member := self.members.get(address):
            count = member.sidecar_heartbeat_count + 1
            self.record_message(address, now_s)
            member.sidecar_heartbeat_count = count
            member.is_blocked |= count >= MIN_SIDECAR_HEARTBEATS_TO_BLOCK
        else:
            self.record_message(address, now_s)
        return member

    def find_route_capacities(self, route: Route) -> list[RouteCapacity]:
        if self._capacities_version != self.version:
            self._capacities_version, self._capacities = self.version, {}
            for member in self.members.values():
                for capacity in member.capacities:
                    for queue in {capacity.route.queue, ANY_QUEUE}:
                        key = capacity.route.kind, queue
                        self._capacities.setdefault(key, []).append(capacity)
        candidates = self._capacities.get((route.kind, route.queue), ())
        return [capacity for capacity in candidates if capacity.route.can_serve(route)]

    def list_member_builds(self, route: Route) -> dict[str, str]:
        """Returns the builds of the members for `route`. Omits blocked ones, unless all are."""
        members = [capacity.member for capacity in self.find_route_capacities(route)]
        responsive = [member for member in members if not member.is_blocked]
        return {member.address: member.build for member in responsive or members}

    def update(self, address: str, heartbeat: MemberHeartbeat, now_s: float) -> MemberState | None:
        """Returns the member, or None if the heartbeat is stale."""
        if self._has_departed(address):
            return None
        self._removed.pop(address, None)
        member = self.members.get(address) or self.members.setdefault(address, MemberState(address))
        last = member.heartbeat
        if last is not None and heartbeat.sequence_number <= last.sequence_number:
            return None
        member.heartbeat, member.slots, member.build = heartbeat, heartbeat.slots, heartbeat.build
        member.is_poller, member.is_blocked = heartbeat.role == "swf", False
        if self._is_local(address):
            member.local_slots = (
                LOCAL_DECIDER_SLOTS if heartbeat.role == "decider" else member.slots
            )
        self.record_message(address, now_s)
        is_changed = last is None or (last.routes, last.state) != (
            heartbeat.routes,
            heartbeat.state,
        )
        if is_changed or member.has_slot_updates:
            member.has_slot_updates = False
            self._rebuild_capacities(member, heartbeat)
        elif len(heartbeat.task_tokens) < heartbeat.slots:
            member.clear_full_flags()
        return member

    def update_slots(self, member: MemberState, update: SlotUpdate) -> None:
        if member.heartbeat is None or member.heartbeat.state != "serving":
            return
        member.slots, member.has_slot_updates = update.slots, True
        for registration in update.routes:
            route = registration.route
            capacities = [c for c in self.find_route_capacities(route) if c.member is member]
            if capacities:
                capacities[0].max_slots = registration.slots
            elif registration.slots:
                member.capacities.append(
                    capacity := RouteCapacity(member, route, registration.slots)
                )
                self._capacities.setdefault((route.kind, route.queue), []).append(capacity)
                self._capacities_version = self.version = self.version + 1

    def find_lost_tasks(
        self, member: MemberState, heartbeat: MemberHeartbeat, now_s: float
    ) -> list[TaskLost]:
        """Returns the assignments that the member's heartbeats have omitted for a resend interval.

        One omission proves nothing, because the task or its result may have been in transit.
        Neither do the heartbeats that were waiting in the inbox while the task was committed.
        """
        listed_nonces = {task_token.nonce for task_token in heartbeat.task_tokens}
        member.unlisted_since = {
            nonce: member.unlisted_since.get(nonce, (now_s, member.received_sequence_number))
            for nonce, assignment in member.assignments.items()
            if nonce not in listed_nonces and assignment.sent_s < self.unsent_since_s
        }
        return [
            TaskLost(member.assignments[nonce].task_token)
            for nonce, (since_s, sequence_number) in member.unlisted_since.items()
            if now_s - since_s >= 0.9 * self._timing.resend_interval_s
            and heartbeat.sequence_number >= sequence_number + MIN_OMISSIONS_TO_LOSE
        ]

    def remove_departed_member(self, member: MemberState) -> list[TaskLost]:
        self._remove_member(member)
        return [TaskLost(assignment.task_token) for assignment in member.assignments.values()]

    def count_missed_heartbeat(self) -> None:
        """Call once per interval in which this coordinator's own heartbeat passed the broker."""
        for member in self.members.values():
            member.missed_heartbeats += 1

    def reset_missed_heartbeats(self) -> None:
        for member in self.members.values():
            member.missed_heartbeats = -RECONNECT_GRACE_HEARTBEATS
        self._removed = {a: last for a, last in self._removed.items() if self._has_departed(a)}

    def expire_members(self, include_undiscovered: bool = False) -> list[TaskLost]:
        timing, lost_tasks = self._timing, []
        for member in list(self.members.values()):
            timeout_s = timing.member_timeout_s if member.heartbeat else timing.discovery_timeout_s
            is_expired = member.missed_heartbeats * timing.heartbeat_interval_s >= timeout_s
            if is_expired or (include_undiscovered and member.heartbeat is None):
                self._remove_member(member)
                lost_tasks += self._report_crash(member)
        return lost_tasks

    def _report_crash(self, member: MemberState) -> list[TaskLost]:
        heartbeat = member.heartbeat or member.final_heartbeat
        assignments = list(member.assignments.values())
        if heartbeat is None:
            suspect = _find_prime_suspect(assignments)
            return [TaskLost(a.task_token, True, a is suspect) for a in assignments]
        if heartbeat.state == "gone":
            return [TaskLost(assignment.task_token) for assignment in assignments]
        message = "%s %s went silent; moving its %d tasks"
        logger.warning(message, heartbeat.role, heartbeat.name, len(assignments))
        # A task that was sent after the latest possible time of the crash did not cause it.
        crash_s = member.last_seen_s + 1.5 * self._timing.heartbeat_interval_s
        received = [assignment for assignment in assignments if assignment.sent_s <= crash_s]
        suspect = _find_prime_suspect(received)
        was_only_task = len(received) == 1 and {*heartbeat.task_tokens} <= {received[0].task_token}
        nonce = heartbeat.isolated_nonce
        return [
            TaskLost(a.task_token, a.sent_s <= crash_s, a is suspect, was_only_task, nonce)
            for a in assignments
        ]

    def _remove_member(self, member: MemberState) -> None:
        del self.members[member.address]
        self.version += 1
        heartbeat = member.heartbeat or member.final_heartbeat
        self._removed[member.address] = heartbeat, member.last_seen_s
        if len(self._removed) > MAX_REMOVED_MEMBERS:
            del self._removed[next(iter(self._removed))]

    def _has_departed(self, address: str) -> bool:
        heartbeat, _ = self._removed.get(address, (None, 0))
        return heartbeat is not None and heartbeat.state == "gone"

    def _rebuild_capacities(self, member: MemberState, heartbeat: MemberHeartbeat) -> None:
        registrations = heartbeat.routes if heartbeat.state == "serving" else []
        member.capacities = [RouteCapacity(member, r.route, r.slots) for r in registrations]
        self.version += 1
        routes = {assignment.route for assignment in member.assignments.values()}
        capacities = {route: member.find_capacity(route) for route in routes}
        for assignment in member.assignments.values():
            assignment.capacity = capacities[assignment.route]
            if assignment.holds_slot and assignment.capacity is not None:
                assignment.capacity.used_slots += 1


def _find_prime_suspect(assignments: list[Assignment]) -> Assignment | None:
    return max(assignments, key=lambda a: (a.crash_count, a.sent_s), default=None)
