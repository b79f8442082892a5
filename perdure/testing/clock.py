"""A clock that runs at the real rate and can also skip ahead."""

import asyncio


class SkippingClock:
    def __init__(self, start_ms: int) -> None:
        self._get_loop_time = asyncio.get_running_loop().time
        self._offset_ms = start_ms - int(self._get_loop_time() * 1000)

    def now_ms(self) -> int:
        return int(self._get_loop_time() * 1000) + self._offset_ms

    def skip_to(self, time_ms: int) -> None:
        self._offset_ms += max(0, time_ms - self.now_ms())
