"""How a worker handles a blob store outage and a failing payload codec."""

from perdure import activity
from perdure.shared.errors import Unavailable
from perdure.shared.payloads.payload_processor import PayloadProcessor
from tests.unit.activity_worker.harness import open_worker


class FailingProcessor(PayloadProcessor):
    """Raises each of the supplied errors once, and otherwise leaves payloads unchanged."""

    def __init__(self, decode_errors=(), encode_errors=()):
        super().__init__()
        self.is_passthrough = False
        self.decode_errors = list(decode_errors)
        self.encode_errors = list(encode_errors)

    async def decode_payloads(self, record, workflow_id):
        if self.decode_errors:
            raise self.decode_errors.pop()
        return record

    async def encode_payloads(self, record, workflow_id):
        if self.encode_errors:
            raise self.encode_errors.pop()
        return record


@activity.define
async def double(value: int) -> int:
    return 2 * value


async def test_decoding_and_encoding_are_retried_through_an_outage(caplog):
    processor = FailingProcessor([Unavailable("read failed")], [Unavailable("write failed")])
    async with open_worker(double, payload_processor=processor) as coordinator:
        assert await coordinator.get_result("double", 21) == 42
    assert caplog.messages == ["read failed; retrying", "write failed; retrying"]


async def test_an_encoding_error_is_not_retryable_and_its_message_is_not_reported():
    processor = FailingProcessor(encode_errors=[ValueError("secret")])
    async with open_worker(double, payload_processor=processor) as coordinator:
        failure = (await coordinator.run_activity("double", 21)).failure
    assert (failure.type, failure.retryable) == ("ValueError", False)
    assert "secret" not in repr(failure)
