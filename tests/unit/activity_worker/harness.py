"""A real worker, connected to a fake coordinator that the test controls."""

import itertools
import json
from contextlib import asynccontextmanager

from perdure.activity_worker.worker import Worker
from perdure.shared.definitions.app import App
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol.messages import (
    COORDINATORS_TOPIC,
    ActivityTask,
    AttemptResult,
    CoordinatorHeartbeat,
    DiscoveryRequest,
    MemberHeartbeat,
)
from perdure.shared.protocol.value_types import ActivitySpec, TaskToken
from perdure.shared.runtime import Runtime, Timing
from perdure.shared.transport.hub import Hub
from tests.support.polling import wait_until

FAST_TIMING = Timing(heartbeat_interval_s=0.05, resend_interval_s=0.1)


class FakeCoordinator:
    def __init__(self, transport):
        self.channel = MessageChannel(transport, "coordinator", Runtime())
        self.received = []
        self.worker_address = None
        self.worker = None
        self._task_keys = itertools.count(1)

    async def open(self):
        await self.channel.open([COORDINATORS_TOPIC], self._handle_messages, lambda: None)

    def _handle_messages(self, sender, messages):
        for message in messages:
            self.received.append(message)
            if isinstance(message, DiscoveryRequest) or sender == self.worker_address:
                self.channel.send(sender, CoordinatorHeartbeat(1, "test", 1, {0: 1}))
            elif isinstance(message, MemberHeartbeat) and message.sequence_number > 1:
                self.worker_address = sender

    def send(self, message):
        self.channel.send(self.worker_address, message)

    def build_task(self, name, *arguments, last_heartbeat=None, **options):
        task_key = next(self._task_keys)
        return ActivityTask(
            TaskToken("order-1", task_key, task_key),
            "0123456789abcdef",
            ActivitySpec(name, **options),
            str(task_key),
            json.dumps(arguments),
            1,
            f"key-{task_key}",
            last_heartbeat,
        )

    def dispatch(self, name, *arguments, **options):
        task = self.build_task(name, *arguments, **options)
        self.send(task)
        return task.task_token

    def list_messages(self, message_type, task_token=None):
        return [
            message
            for message in self.received
            if type(message) is message_type
            and (task_token is None or message.task_token == task_token)
        ]

    async def wait_for_message(self, message_type, task_token=None):
        return (await wait_until(lambda: self.list_messages(message_type, task_token)))[0]

    async def run_activity(self, name, *arguments, **options):
        return await self.wait_for_message(
            AttemptResult, self.dispatch(name, *arguments, **options)
        )

    async def get_result(self, name, *arguments, **options):
        report = await self.run_activity(name, *arguments, **options)
        assert report.status == "completed", report
        return json.loads(report.result)

    async def wait_for_heartbeats(self, count):
        """Waits for `count` more member heartbeats, to test that something does not happen."""
        expected_count = len(self.list_messages(MemberHeartbeat)) + count
        await wait_until(lambda: len(self.list_messages(MemberHeartbeat)) >= expected_count)


@asynccontextmanager
async def open_worker(*app, **options):
    hub = Hub()
    coordinator = FakeCoordinator(hub.connect())
    await coordinator.open()
    coordinator.worker = Worker(
        App(*app), hub.connect(), Runtime(timing=FAST_TIMING), name="w", **options
    )
    await coordinator.worker.start()
    try:
        await wait_until(lambda: coordinator.worker_address)
        yield coordinator
    finally:
        await coordinator.worker.stop()
        await coordinator.channel.close()
