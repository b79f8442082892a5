"""Fair queueing: owners of equal priority are served round-robin, whatever their backlog."""


class FairQueueClock:
    """Gives each task a virtual time: after its owner's previous task, and never in the past."""

    def __init__(self, round_cost: int = 1) -> None:
        self._round_cost = round_cost
        self._current_round = 0
        self._owners: dict[str, list[int]] = {}  # queued task count, and next virtual time

    def add(self, owner: str, cost: int = 1, is_overdue: bool = False) -> int:
        """Returns the round in which to serve the task. Only an overdue one gets the current."""
        earliest_time = (self._current_round + (not is_overdue)) * self._round_cost
        counters = self._owners.get(owner)
        if counters is None:
            self._owners[owner] = [1, earliest_time + cost]
            return earliest_time // self._round_cost
        virtual_time = max(counters[1], earliest_time)
        counters[0] += 1
        counters[1] = virtual_time + cost
        return virtual_time // self._round_cost

    def advance_to(self, round_number: int) -> None:
        if round_number > self._current_round:
            self._current_round = round_number

    def remove(self, owner: str) -> None:
        counters = self._owners[owner]
        counters[0] -= 1
        if not counters[0]:
            del self._owners[owner]
