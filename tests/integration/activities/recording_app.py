"""Activities for worker processes. Each records its starts in a file that the test reads."""

import asyncio
import ctypes
import os
import subprocess
import time
from pathlib import Path

from perdure import activity


def record_start(label):
    with Path(os.environ["ATTEMPT_LOG"]).open("a") as log_file:
        log_file.write(f"{label} {os.getpid()}\n")


@activity.define
async def hang_once(label: str) -> str | None:
    info = activity.info()
    if info.attempt == 1:
        activity.heartbeat(label)
        record_start(label)
        await asyncio.Event().wait()
    return info.last_heartbeat


@activity.define(process=True)
def hang_once_in_process(label: str) -> str:
    if activity.info().attempt == 1:
        record_start(label)
        ctypes.PyDLL(None).sleep(600)
    return label


@activity.define
def hang_once_in_shell(label: str) -> str:
    if activity.info().attempt == 1:
        subprocess.run(f'echo {label} $$ >> "$ATTEMPT_LOG"; sleep 600', shell=True, check=True)
    return label


@activity.define
def hold_the_gil(label: str) -> str:
    record_start(label)
    ctypes.PyDLL(None).sleep(7)
    return label


@activity.define
def wait_for_file(path: str) -> str:
    record_start("waiting")
    while not Path(path).exists():
        time.sleep(0.01)
    return "finished"
