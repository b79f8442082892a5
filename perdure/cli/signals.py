"""Graceful shutdown of the commands that run until they are stopped."""

import asyncio
import logging
import signal

logger = logging.getLogger("perdure")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


async def wait_for_stop_signal(ready_message: str) -> None:
    """Returns on SIGTERM or SIGINT. A second signal ends the process immediately.

    Logs `ready_message` once the handlers are installed, so its reader can safely send a signal.
    """
    loop, stop_requested = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in STOP_SIGNALS:
        loop.add_signal_handler(signal_number, stop_requested.set)
    logger.info("%s", ready_message)
    await stop_requested.wait()
    for signal_number in STOP_SIGNALS:
        loop.remove_signal_handler(signal_number)
        signal.signal(signal_number, signal.SIG_DFL)
    logger.info("stopping; send the signal again to exit immediately")
