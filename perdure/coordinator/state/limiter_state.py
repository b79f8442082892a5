"""The state of one `Limit` key: its permits, and the counters and wait queue derived from them."""

from heapq import heappop, heappush

from perdure.coordinator.fairness import FairQueueClock
from perdure.coordinator.state.batch_context import BatchContext
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.state import AnyItem, Header, Permit


class LimiterState(MutableState):
    def __init__(self, workflow_id: str, context: BatchContext, header: Header) -> None:
        super().__init__(workflow_id, context, header)
        self.running_count = 0
        self.rate_token_count = 0  # taken by granted permits, and not yet returned
        self._wait_queue: list[tuple[int, int, int]] = []  # a heap of -priority, round, -key
        self._clock = FairQueueClock()
        self._is_check_due = True  # a shard may have rolled back while this state was not cached

    def _insert_item(self, item: AnyItem) -> None:
        super()._insert_item(item)
        if type(item) is Permit and item.granted:
            self._update_counters(item, 1)
        elif type(item) is Permit:
            round_number = self._clock.add(item.workflow_id)
            heappush(self._wait_queue, (-item.priority, round_number, -item.key))

    def request_permit_check(self) -> None:
        self._is_check_due = True

    def take_permits_to_check(self) -> list[Permit]:
        """Returns the permits that attempts hold, once for each requested check."""
        is_due, self._is_check_due = self._is_check_due, False
        permits = (item for item in self.items.values() if type(item) is Permit)
        return [p for p in permits if p.granted and not p.attempt_ended] if is_due else []

    def find_next_waiting_permit(self) -> Permit | None:
        while self._wait_queue:
            if type(permit := self.items.get(-self._wait_queue[0][2])) is Permit:
                return permit
            heappop(self._wait_queue)
        return None

    def grant_permit(self, permit: Permit) -> None:
        """`permit` must be the result of `find_next_waiting_permit`."""
        self._clock.advance_to(heappop(self._wait_queue)[1])
        self._clock.remove(permit.workflow_id)
        self.mark_changed(permit)
        permit.granted = True
        self._update_counters(permit, 1)

    def remove_waiting_permit(self, permit: Permit) -> None:
        self._clock.remove(permit.workflow_id)
        self.remove_item(permit)

    def update_permit(
        self, permit: Permit, has_started: bool, has_ended: bool, due_ms: int
    ) -> None:
        """Updates a granted permit, and removes it once it holds no slot and no rate token."""
        self._update_counters(permit, -1)
        self.mark_changed(permit)
        permit.attempt_started |= has_started
        permit.attempt_ended |= has_ended
        self.set_deadline(permit, due_ms)
        self._update_counters(permit, 1)
        if permit.attempt_ended and not due_ms:
            self.remove_item(permit)

    def _update_counters(self, permit: Permit, sign: int) -> None:
        self.running_count += sign * (not permit.attempt_ended)
        if permit.limit.rate is not None:
            holds_token = permit.due_ms != 0 if permit.attempt_started else not permit.attempt_ended
            self.rate_token_count += sign * holds_token
