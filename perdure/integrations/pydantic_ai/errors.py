"""Decides which errors are retried, and raises them in the workflow as the library's classes."""

import json
import math
from collections.abc import Callable
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai._model_request_attempts import AttemptTiming, attempt_timing, mark_attempt_timing
from pydantic_ai.durable_exec import _utils as stream_marks
from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_ai.durable_exec._model_error_codec import decode_model_error, encode_model_error
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, ModelHTTPError
from pydantic_ai.messages import ModelResponse

from perdure.integrations.pydantic_ai.codec import CODEC
from perdure.shared.errors import ActivityError, Failure
from perdure.shared.payloads.failures import ClassifiedError, encode_failure

MAX_RETRY_AFTER_S = 86_400
_RETRYABLE_CLIENT_STATUSES = (408, 409, 429)
_PERMANENT_MODEL_ERRORS = (
    exceptions.ModelRequestRejectedError,
    exceptions.ModelQuotaExceededError,
    exceptions.ModelRequestTimeout,  # the user's own deadline for the request
)
# These are rebuilt from their message. A subclass precedes its base.
_MESSAGE_ERRORS = {
    cls.__name__: cls
    for cls in (
        exceptions.ContentFilterError,
        exceptions.UnexpectedModelBehavior,
        exceptions.UsageLimitExceeded,
        exceptions.SuspendedResponseExpired,
        exceptions.UnsupportedSettingWarning,
    )
}


class EncodedAgentError(Failure):
    """The cause of an activity's error. `details` is the JSON from which a workflow rebuilds it."""


def classify_error(
    error: Exception, redact: Callable[[str], str], *, retries_model_errors: bool
) -> Exception:
    """Returns the error for the activity to raise. It has no secret, also in its traceback."""
    description, info = _describe_error(error), encode_failure(error)
    message, traceback = redact(info.message), redact(info.traceback)
    is_unchanged = (message, traceback) == (info.message, info.traceback)
    if description is None and is_unchanged and not is_non_retryable(error):
        return error
    classified = ClassifiedError(info.type, message, traceback, info.lineage)
    classified.is_retryable = info.retryable and _is_retryable(error, retries_model_errors)
    classified.retry_after_ms = math.ceil(1000 * _get_retry_after_s(error))
    details = description and redact(json.dumps(description))
    classified.__cause__ = EncodedAgentError(message, details) if details else None
    return classified


def _is_retryable(error: BaseException, retries_model_errors: bool) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return any(_is_retryable(member, retries_model_errors) for member in error.exceptions)
    if is_non_retryable(error) or isinstance(error, exceptions.RetryModelRequest):
        return False
    if not isinstance(error, ModelAPIError):
        return True
    if not retries_model_errors or isinstance(error, _PERMANENT_MODEL_ERRORS):
        return False
    if not isinstance(error, ModelHTTPError):
        return True
    if error.provider_retry_hint is not None:
        return error.provider_retry_hint
    return not 400 <= error.status_code < 500 or error.status_code in _RETRYABLE_CLIENT_STATUSES


def _get_retry_after_s(error: BaseException) -> float:
    if isinstance(error, FallbackExceptionGroup):  # The first model to recover can answer.
        members = [member for member in error.exceptions if _is_retryable(member, True)]
        return min(map(_get_retry_after_s, members), default=0)
    return model_error_retry_after(error, maximum=MAX_RETRY_AFTER_S) or 0


def _describe_error(error: BaseException) -> dict[str, Any] | None:
    description: dict[str, Any]
    if isinstance(error, FallbackExceptionGroup):
        members = [_describe_error(member) for member in error.exceptions]
        return {"message": error.message, "members": members} if all(members) else None
    if isinstance(error, exceptions.RetryModelRequest):
        return {"retry_model": error.model} if isinstance(error.model, str | None) else None
    if isinstance(error, ModelAPIError) and (encoded := encode_model_error(error)):
        (encoded["state"].get("headers") or {}).pop("set-cookie", None)
        description = {"model_error": encoded}
    elif name := next((n for n, cls in _MESSAGE_ERRORS.items() if isinstance(error, cls)), None):
        description = {"class": name, "message": str(error)}
    else:
        return None
    # The library reads these to record the failed attempt, and to fall back to another model.
    if timing := attempt_timing(error):
        description["timing"] = CODEC.dump(AttemptTiming, timing)
    if response := stream_marks.streamed_before_failing(error):
        description["response"] = CODEC.dump(ModelResponse, response)
    return description | {"output_mode": stream_marks.resolved_output_mode(error)}


def rebuild_error(error: ActivityError) -> Exception | None:
    """Returns the library's error that the activity's last attempt raised, if it raised one."""
    encoded = error.__cause__ and error.__cause__.__cause__
    if not isinstance(encoded, EncodedAgentError):
        return None
    try:
        return _build_error(json.loads(encoded.details))
    except ValueError:  # It was truncated, or this release of the library lacks its class.
        return None


def _build_error(description: dict[str, Any]) -> Exception:
    error: Exception | None
    match description:
        case {"members": members, "message": message}:
            return FallbackExceptionGroup(message, list(map(_build_error, members)))
        case {"retry_model": model}:
            return exceptions.RetryModelRequest(model)
        case {"class": name, "message": message}:
            error = _MESSAGE_ERRORS[name](message)
        case _:
            if (error := decode_model_error(description["model_error"])) is None:
                raise ValueError(f"unknown model error {description['model_error']['qualname']}")
    if timing := description.get("timing"):
        mark_attempt_timing(error, CODEC.load(AttemptTiming, timing))
    if response := description.get("response"):
        stream_marks.mark_streamed_before_failing(error, CODEC.load(ModelResponse, response))
    if output_mode := description["output_mode"]:
        stream_marks.mark_resolved_output_mode(error, output_mode)
    return error
