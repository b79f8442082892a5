"""Runs the user's validators on a result that a client is about to send by task token."""

import asyncio
from contextlib import suppress

from perdure.shared.errors import PayloadError, Unavailable
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.payloads.codec.scope import DecodeScope
from perdure.shared.payloads.codec.value_inspection import QUOTED_CLASS_KEY
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.requests import CheckResult, Reply
from perdure.shared.protocol.value_types import FailureInfo, Outcome, Status


async def answer_check(
    request: CheckResult, signature: Signature, processor: PayloadProcessor, channel: MessageChannel
) -> None:
    with suppress(Unavailable):  # The blob store is down, and the client resends the request.
        try:
            payload = await processor.decode_payload(request.payload)
            result = await asyncio.to_thread(_validate_result, signature, payload)
            outcome = Outcome(
                Status.COMPLETED, processor.check_size(result, signature.result.label)
            )
        except PayloadError as error:
            outcome = Outcome(Status.FAILED, failure=FailureInfo("PayloadError", str(error)))
        reply = Reply(request.request_id, outcome=outcome)
        channel.send(request.reply_to, await processor.encode_payloads(reply, request.workflow_id))


def _validate_result(signature: Signature, payload: str | None) -> str | None:
    """Returns the payload to record, which lists the checks that it passed if it can."""
    value = signature.decode_result(payload, scope=(scope := DecodeScope()))
    if any(field.is_forbidden for field in scope.unknown):
        signature.decode_result(payload)  # Raises `PayloadError`.
    try:
        encoded = signature.encode_result(value)
    except PayloadError:
        if payload and QUOTED_CLASS_KEY in payload:
            raise  # Only encoding validates the fields of a tagged object.
        return payload  # It has a type that can be received but not sent, such as `SecretStr`.
    return payload if scope.unknown else encoded  # Another build may know those fields.
