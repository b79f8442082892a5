"""Activities that run in subprocesses, which must be able to import them."""

import asyncio
import ctypes
import logging
import os
import subprocess
import sys
import time

from perdure import Failure, activity

time.sleep(float(os.environ.get("IMPORT_SECONDS", 0)))


class CorruptFile(Failure):
    pass


@activity.define(process=True)
def get_pid() -> int:
    logging.getLogger("shop").warning("in process %d", os.getpid())
    return os.getpid()


@activity.define(process=True)
async def raise_failure() -> None:
    await asyncio.sleep(0)
    raise CorruptFile("bad header")


@activity.define(process=True)
def exit_immediately() -> None:
    activity.heartbeat("before exit")
    os._exit(7)


@activity.define(process=True)
def hang() -> None:
    descendant = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    activity.heartbeat([os.getpid(), descendant.pid])
    ctypes.PyDLL(None).sleep(600)  # holds the GIL


@activity.define(process=True)
def hang_with_detached_process() -> None:
    activity.heartbeat([subprocess.Popen(["sleep", "600"], start_new_session=True).pid])
    time.sleep(600)


@activity.define(process=True)
def repeat_text(length: int, delay_s: float) -> str:
    time.sleep(delay_s)
    return "x" * length
