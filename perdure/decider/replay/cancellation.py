"""Keeps a run's cancel request pending until workflow code has received it.

asyncio forwards a cancel to the awaited task, and keeps no record of it. If that task ends without
raising it, as a task group that is already failing does, the cancel is delivered again.
"""

import asyncio
from functools import partial
from typing import Any

from perdure.decider.event_loop import asyncio_compat


class Cancellation:
    def __init__(self, activation_id: int) -> None:
        self.activation_id = activation_id  # of the activation that brought the request
        self._forwarded_to: dict[asyncio.Future[Any], asyncio.Future[Any]] = {}

    def deliver_to(self, task: Any) -> None:
        recipients = [task]
        for recipient in recipients:
            awaited = asyncio_compat.get_awaited_future(recipient)
            if isinstance(awaited, asyncio.Task) or asyncio_compat.get_gather_children(awaited):
                self._forwarded_to[recipient] = awaited
                awaited.add_done_callback(partial(self._redeliver_if_masked, recipient))
                recipients.append(awaited)
            recipients.extend(asyncio_compat.get_gather_children(recipient))
        task.cancel()

    def is_pending_for(self, task: Any) -> bool:
        return asyncio_compat.has_undelivered_cancel(task) or self._was_masked(task)

    def _was_masked(self, task: Any) -> bool:
        awaited = self._forwarded_to.get(task)
        if awaited is None or not awaited.done():
            return False
        # If `task` also cancelled `awaited`, it attributes the `CancelledError` to its own call.
        return getattr(awaited, "canceller", None) is task or self._failed_instead(awaited)

    def _failed_instead(self, future: Any) -> bool:
        """Whether `future` raised another exception in place of the cancel."""
        if not future.done() or future.cancelled():
            return False
        children = asyncio_compat.get_gather_children(future)
        return isinstance(asyncio_compat.peek_exception(future), Exception) and (
            self.is_pending_for(future) or any(map(self._failed_instead, children))
        )

    def _redeliver_if_masked(self, task: asyncio.Task[Any], awaited: object) -> None:
        """Runs after `task` has resumed from `awaited`, and has suspended again or ended."""
        if not task.done() and self._forwarded_to.get(task) is awaited and self._was_masked(task):
            del self._forwarded_to[task]
            task.uncancel()
            self.deliver_to(task)
