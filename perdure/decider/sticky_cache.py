"""Keeps runs in memory between decision tasks. Evicting one only costs a replay."""

from collections import OrderedDict

from perdure.decider.replay.replayer import Replay

type RunKey = tuple[str, str]  # workflow id and run id

MAX_RUNS = 10_000
MAX_BYTES = 128 * 1024 * 1024
# Caps the size counted for one run. Sizes are overestimated, so without the cap two long runs
# would evict each other at every step.
MIN_CACHED_RUNS = 8


class StickyCache:
    def __init__(self, max_runs: int = MAX_RUNS, max_bytes: int = MAX_BYTES) -> None:
        self.max_runs = max_runs
        self.max_bytes = max_bytes
        self._entries: OrderedDict[RunKey, tuple[Replay, int, int]] = OrderedDict()  # nonce, size
        self._total_bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: RunKey) -> bool:
        return key in self._entries

    def take(self, key: RunKey, nonce: int) -> Replay | None:
        """Removes and returns the run, if its last decision task had this `nonce`."""
        entry = self._entries.get(key)
        return self._remove(key) if entry is not None and entry[1] == nonce else None

    def put(self, key: RunKey, nonce: int, replay: Replay) -> None:
        self.evict(key)
        size = min(replay.estimate_size_bytes(), self.max_bytes // MIN_CACHED_RUNS)
        self._entries[key] = replay, nonce, size
        self._total_bytes += size
        while len(self._entries) > self.max_runs or self._total_bytes > self.max_bytes:
            self.evict(next(iter(self._entries)))

    def evict(self, key: RunKey) -> None:
        if key in self._entries:
            self._remove(key).close()

    def clear(self) -> None:
        for key in list(self._entries):
            self.evict(key)

    def _remove(self, key: RunKey) -> Replay:
        replay, _, size = self._entries.pop(key)
        self._total_bytes -= size
        return replay
