"""A worker program with a sidecar, a short heartbeat interval and activities that block it."""

import asyncio
import ctypes
import itertools
import time

from perdure import activity
from perdure.activity_worker.worker import Worker
from perdure.shared.backends import create_transport
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.runtime import Runtime, Timing
from tests.support.polling import wait_until


@activity.define
def hold_the_gil() -> None:
    ctypes.PyDLL(None).sleep(600)


@activity.define
async def block_the_loop() -> None:
    for step in itertools.count():
        activity.heartbeat(step)
        time.sleep(0.01)


async def main():
    settings, app = Settings.load(), App(hold_the_gil, block_the_loop)
    runtime = Runtime(timing=Timing(heartbeat_interval_s=0.05))
    worker = Worker(app, create_transport(settings), runtime, name="w", sidecar=settings)
    await worker.start()
    await wait_until(lambda: worker._sidecar._is_ready)
    print("ready", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
