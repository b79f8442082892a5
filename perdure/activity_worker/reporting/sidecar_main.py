"""The entry point of the sidecar, which sends heartbeats for as long as its worker is alive.

A C call that holds the GIL blocks every thread of the worker, so only another process can report
to the coordinators that the worker is alive. Its broker connection also outlasts the worker's,
which the broker drops when the event loop stalls, so it forwards cancellations to the worker too.
"""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress

import msgspec
import psutil

from perdure.shared.config.settings import Settings
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.messaging.router import Router
from perdure.shared.protocol import messages
from perdure.shared.protocol.messages import BROADCAST_TOPIC, COORDINATORS_TOPIC, AttemptProgress
from perdure.shared.runtime import Runtime
from perdure.shared.transport import Transport, TransportError

MAX_DATAGRAM_BYTES = 64 * 1024
MAX_MISSED_PINGS = 1.5  # in heartbeat intervals; after that, the worker counts as blocked
INTERRUPT_SIGNAL = signal.SIGWINCH  # Ignored by default, like SIGURG, which a decider uses.
STOPPED_STATUSES = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class SidecarConfig(msgspec.Struct):
    """Passed as one line on stdin, where other users cannot read the passwords in `settings`."""

    settings: Settings
    worker_address: str
    worker_pid: int
    heartbeat_interval_s: float
    socket_fd: int
    handles_interrupt_signal: bool


class SidecarServer:
    """Each datagram from the worker is a report to forward, or None as a ping from its loop.

    Each datagram to the worker is a `CancelAttempt`, or None when the sidecar is ready.
    """

    def __init__(self, config: SidecarConfig, transport: Transport) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._channel = MessageChannel(transport, "sidecar", Runtime())
        self._router = Router(self._channel)
        self._socket = socket.socket(fileno=config.socket_fd)
        self._socket.setblocking(False)
        self._decoder = msgspec.msgpack.Decoder[AttemptProgress | None](AttemptProgress | None)
        self._pinged_at_s = self._loop.time()

    async def run(self) -> None:
        config, interval_s = self._config, self._config.heartbeat_interval_s
        worker = psutil.Process(config.worker_pid)
        heartbeat = messages.SidecarHeartbeat(config.worker_address)
        await self._channel.open([BROADCAST_TOPIC], self._handle_messages, self._request_discovery)
        self._request_discovery()
        self._loop.add_reader(self._socket, self._read_datagrams)
        self._socket.send(msgspec.msgpack.encode(None))
        # A process that the worker forked can keep stdin open, so the parent's pid is checked too.
        while os.getppid() == config.worker_pid:
            if worker.status() not in STOPPED_STATUSES:
                self._channel.send(COORDINATORS_TOPIC, heartbeat)
            await asyncio.sleep(interval_s)

    def _request_discovery(self) -> None:
        self._channel.send(COORDINATORS_TOPIC, messages.DiscoveryRequest())

    def _handle_messages(self, sender: str, batch: list[messages.AnyMessage]) -> None:
        for message in batch:
            if type(message) is messages.CoordinatorHeartbeat:
                self._router.handle_heartbeat(sender, message)
            elif type(message) is messages.CancelAttempt:
                self._forward_cancellation(message)

    def _forward_cancellation(self, message: messages.CancelAttempt) -> None:
        config, silent_s = self._config, self._loop.time() - self._pinged_at_s
        is_blocked = silent_s > MAX_MISSED_PINGS * config.heartbeat_interval_s
        with suppress(OSError):  # The coordinator resends the message.
            self._socket.send(msgspec.msgpack.encode(message))
        if is_blocked and config.handles_interrupt_signal and os.getppid() == config.worker_pid:
            os.kill(config.worker_pid, INTERRUPT_SIGNAL)

    def _read_datagrams(self) -> None:
        with suppress(BlockingIOError):
            while True:
                report = self._decoder.decode(self._socket.recv(MAX_DATAGRAM_BYTES))
                if report is None:
                    self._pinged_at_s = self._loop.time()
                elif not self._router.send(report.task_token.workflow_id, report):
                    self._channel.send(COORDINATORS_TOPIC, report)


async def main(config: SidecarConfig) -> None:
    from perdure.shared.backends import create_transport

    # The sidecar has no state to save, so it exits as soon as stdin closes.
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
    with suppress(psutil.NoSuchProcess, ConnectionError, TransportError):  # The worker restarts it.
        await SidecarServer(config, create_transport(config.settings)).run()
    os._exit(0)


if __name__ == "__main__":
    # A signal to the worker's process group starts a drain, during which the sidecar must run.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    asyncio.run(main(msgspec.json.decode(sys.stdin.buffer.readline(), type=SidecarConfig)))
