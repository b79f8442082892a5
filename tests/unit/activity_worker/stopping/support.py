import asyncio
import time

from perdure.shared.protocol.messages import (
    AttemptResult,
    CancelAttempt,
)
from tests.support.polling import wait_until

NEVER_S = 3_600


async def cancel_when(coordinator, name, predicate):
    """Returns the result that the worker reports after the cancellation."""
    task_token = coordinator.dispatch(name)
    await wait_until(predicate, timeout_s=60)
    coordinator.send(CancelAttempt(task_token))
    return await coordinator.wait_for_message(AttemptResult, task_token)


class Spinner:
    """Code that never checks for cancellation."""

    def __init__(self):
        self.steps = []

    def spin(self):
        try:
            self.steps.append("started")
            while True:
                time.sleep(0.005)
        finally:
            self.steps.append("stopped")

    async def spin_on_loop(self):
        try:
            self.steps.append("started")
            await asyncio.Event().wait()
        finally:
            self.steps.append("stopped")
