"""Starts and supervises the worker's sidecar process, whose entry point is `sidecar_main`."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from types import FrameType

import msgspec

from perdure.activity_worker.execution.context_propagation import get_current_attempt
from perdure.activity_worker.execution.patches import find_caller
from perdure.activity_worker.reporting import sidecar_main
from perdure.activity_worker.reporting.sidecar_main import INTERRUPT_SIGNAL
from perdure.shared.config.settings import Settings
from perdure.shared.protocol.messages import AttemptProgress, CancelAttempt

logger = logging.getLogger("perdure")

MIN_HEARTBEATS_BETWEEN_STARTS = 3

_decode_datagram = msgspec.msgpack.Decoder[CancelAttempt | None](CancelAttempt | None).decode


class Sidecar:
    _process: subprocess.Popen[bytes]
    _started_at_s: float

    def __init__(
        self,
        settings: Settings,
        worker_address: str,
        interval_s: float,
        on_cancel: Callable[[CancelAttempt], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_cancel = on_cancel
        self._context = copy_context()
        is_main_thread = threading.current_thread() is threading.main_thread()
        handles_signal = is_main_thread and signal.getsignal(INTERRUPT_SIGNAL) is signal.SIG_DFL
        if handles_signal:
            signal.signal(INTERRUPT_SIGNAL, self._interrupt_blocking_attempt)
        # A datagram is sent atomically, so any thread can send one without a lock.
        self._socket, self._peer_socket = socket.socketpair(type=socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._config = sidecar_main.SidecarConfig(
            settings,
            worker_address,
            os.getpid(),
            interval_s,
            self._peer_socket.fileno(),
            handles_signal,
        )
        self._loop.add_reader(self._socket.fileno(), self._read_datagrams)
        self._start_process()

    def ping_or_restart(self) -> None:
        """Reports that the event loop is responsive, or restarts the sidecar if it has exited."""
        if (status := self._process.poll()) is None:
            self.send(None)
            return
        self._is_ready = False
        min_delay_s = MIN_HEARTBEATS_BETWEEN_STARTS * self._config.heartbeat_interval_s
        if self._loop.time() - self._started_at_s > min_delay_s:
            logger.warning("the sidecar exited with status %s; restarting", status)
            self._kill_process()
            try:
                self._start_process()
            except OSError as error:
                logger.warning("could not restart the sidecar: %s", error)

    def send(self, report: AttemptProgress | None) -> bool:
        """Thread-safe. Returns False if the caller must send `report` itself."""
        if not self._is_ready:
            return False
        data = msgspec.msgpack.encode(report)
        try:
            return len(data) <= sidecar_main.MAX_DATAGRAM_BYTES and self._socket.send(data) > 0
        except OSError:
            return False

    def close(self) -> None:
        self._is_ready = False
        self._loop.remove_reader(self._socket.fileno())
        self._kill_process()
        if self._config.handles_interrupt_signal:
            signal.signal(INTERRUPT_SIGNAL, signal.SIG_DFL)
        self._socket.close()
        self._peer_socket.close()

    def _start_process(self) -> None:
        self._is_ready = False
        self._started_at_s = self._loop.time()
        self._process = subprocess.Popen(
            # -P keeps files in the working directory from shadowing the standard library.
            [sys.executable, "-P", "-m", sidecar_main.__name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[self._config.socket_fd],
        )
        assert self._process.stdin is not None
        self._process.stdin.write(msgspec.json.encode(self._config) + b"\n")

    def _kill_process(self) -> None:
        with self._process:
            self._process.kill()

    def _read_datagrams(self) -> set[int]:
        """Returns the nonces of the cancelled attempts."""
        nonces = set()
        with suppress(BlockingIOError):
            while True:
                message = _decode_datagram(self._socket.recv(sidecar_main.MAX_DATAGRAM_BYTES))
                if message is None:
                    self._is_ready = True
                else:
                    nonces.add(message.task_token.nonce)
                    self._loop.call_soon_threadsafe(self._on_cancel, message, context=self._context)
        return nonces

    def _interrupt_blocking_attempt(self, signal_number: int, frame: FrameType | None) -> None:
        """Cancels an async activity that blocks the event loop, and so reaches no `await`."""
        nonces, attempt = self._read_datagrams(), get_current_attempt()
        if attempt is None or attempt.cancelled or attempt.task.task_token.nonce not in nonces:
            return
        # The engine's own callbacks can run in an attempt's context too.
        if frame and asyncio.current_task() and not find_caller(frame)[1].startswith("perdure."):
            attempt.cancelled = True
            raise asyncio.CancelledError
