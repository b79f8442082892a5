"""Validates a result before it completes an activity by task token."""

import asyncio

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.schema import check_result, has_checks
from perdure.shared.protocol.requests import CheckResult, Reply
from perdure.shared.protocol.value_types import Payload, TaskToken
from perdure.starter.rpc.session import Session

SCHEMA_POLL_DELAYS_S = (0, 0.05, 0.15, 0.3, 0.5, 1.0)


async def validate_result(
    session: Session, task_token: TaskToken, payload: Payload, label: str
) -> Payload | None:
    """Returns the payload to send. Only a worker has the user's validators, if there are any."""
    schema = await _fetch_schema(session, task_token)
    check_result(schema, payload, label)
    if not has_checks(schema):
        return payload
    outcome = (await _send_check(session, task_token, payload)).outcome
    assert outcome is not None
    if outcome.failure is not None:
        raise PayloadError(outcome.failure.message)
    return outcome.result


async def _fetch_schema(session: Session, task_token: TaskToken) -> str:
    """A worker of release 0.1.0 reports the schema only with `complete_later`.

    The wait is bounded because the activity itself may be waiting for this completion.
    """
    for delay_s in SCHEMA_POLL_DELAYS_S:
        await asyncio.sleep(delay_s)
        if schema := (await _send_check(session, task_token, None)).result_schema:
            return schema
    return "{}"


async def _send_check(session: Session, task_token: TaskToken, payload: Payload | None) -> Reply:
    request = CheckResult(session.generate_id(), task_token.workflow_id, task_token, payload)
    return await session.send_or_raise(request)
