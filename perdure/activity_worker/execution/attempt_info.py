"""The description of an attempt that activity code and interceptors get."""

from dataclasses import dataclass, field
from typing import Any

from perdure.activity_worker.execution.attempt import Attempt, IncompatibleDetails
from perdure.activity_worker.execution.context_propagation import get_current_attempt
from perdure.shared.builds.gap_analysis import DETAILS_LABEL
from perdure.shared.payloads.codec import get_codec
from perdure.shared.payloads.codec.class_fields import build_field_gaps
from perdure.shared.payloads.codec.scope import DecodeScope
from perdure.shared.protocol.builds import GapPolicy
from perdure.shared.protocol.task_tokens import encode_token
from perdure.shared.protocol.value_types import Payload


@dataclass(frozen=True, slots=True)
class Info:
    idempotency_key: str
    """Equal for every attempt of one call, and different for every other call."""
    attempt: int = 1
    activity: str = ""
    activity_id: str = ""
    workflow_id: str = ""
    run_id: str = ""
    queue: str = ""
    token: str = field(default="", repr=False)
    """The task token, with which a client can complete this attempt; see `complete_later`."""
    _details: Payload | None = field(default=None, repr=False)

    @property
    def last_heartbeat(self) -> Any:
        """The last heartbeat details that an earlier attempt sent, or None."""
        return _decode_details(self._details, Any)

    def last_heartbeat_as[T](self, hint: type[T]) -> T | None:
        """Returns `last_heartbeat` decoded as `hint`, such as a model or a dataclass."""
        return None if self._details is None else _decode_details(self._details, hint)


def _decode_details(payload: Payload | None, hint: Any) -> Any:
    """The hint is known only now, so a gap ends an attempt whose function has already started."""
    attempt = get_current_attempt()
    policy = attempt.task.details_gap_policy if attempt else GapPolicy.STRICT
    scope = None if policy is GapPolicy.STRICT else DecodeScope()
    try:
        return get_codec(hint).decode(payload, DETAILS_LABEL, scope)
    finally:
        if attempt and scope and scope.unknown and policy is GapPolicy.REPORT:
            attempt.gaps = tuple(build_field_gaps(DETAILS_LABEL, scope.unknown))
            raise IncompatibleDetails from None


def build_info(attempt: Attempt) -> Info:
    task = attempt.task
    return Info(
        idempotency_key=task.idempotency_key,
        attempt=task.attempt,
        activity=task.activity.name,
        activity_id=task.activity_id,
        workflow_id=task.task_token.workflow_id,
        run_id=task.run_id,
        queue=task.activity.queue,
        token=encode_token(task.task_token),
        _details=task.last_heartbeat,
    )
