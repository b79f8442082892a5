"""Exceptions that stop workflow code."""

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from perdure.decider import source_locations
from perdure.decider.source_locations import SourceLocation
from perdure.shared.errors import PayloadError
from perdure.shared.payloads.failures import MAX_TRACEBACK_LENGTH, encode_failure
from perdure.shared.protocol.value_types import FailureInfo

NONDETERMINISM = "NondeterminismError"


class WorkflowAbort(BaseException):
    """Unwinds the code of a stuck or evicted run. Catching it does not resume the run."""


class ContinueAsNew(BaseException):
    """Unwinds the code that called `continue_as_new`."""


class DecisionTaskError(Exception):
    """Fails the decision task, which makes the run stuck."""

    def __init__(
        self, error_type: str, message: str, locations: Sequence[SourceLocation] = ()
    ) -> None:
        super().__init__(message)
        self.error_type = error_type
        self.locations = locations  # not formatted yet, because formatting reads source files

    def to_failure_info(self) -> FailureInfo:
        message, traceback = str(self), f"{self.error_type}: {self}\n"
        if stack := source_locations.build_stack_summary(self.locations):
            message += f" (at {source_locations.format_editable_location(stack)})"
            traceback = f"Traceback (most recent call last):\n{''.join(stack.format())}{traceback}"
        return FailureInfo(self.error_type, message, traceback=traceback)


class ThreadRequired(DecisionTaskError):
    """The run would block the decider's event loop, so it must be replayed in a thread."""

    def __init__(self) -> None:
        super().__init__("ThreadRequired", "the run is too large for the decider's event loop")


class UnhandledWorkflowError(DecisionTaskError):
    """Workflow code raised an exception of a type that does not close the run."""

    def __init__(self, error: BaseException, locations: Sequence[SourceLocation] = ()) -> None:
        super().__init__(type(error).__name__, "", locations)
        self.error = error

    def to_failure_info(self) -> FailureInfo:
        return encode_error(self.error, self.locations)


def encode_error(error: BaseException, fallback: Sequence[SourceLocation] = ()) -> FailureInfo:
    """The traceback shows the user frames of `error`, or `fallback` if it has none."""
    traceback = source_locations.build_user_traceback(error)
    traceback.stack = traceback.stack or source_locations.build_stack_summary(fallback)
    text = "".join(traceback.format())[-MAX_TRACEBACK_LENGTH:]
    return replace(encode_failure(error), traceback=text.encode(errors="backslashreplace").decode())


def convert_to_failure(error: Exception) -> FailureInfo:
    """Converts an error that ended a decision task or a query task."""
    if isinstance(error, DecisionTaskError):
        return error.to_failure_info()
    if not isinstance(error, PayloadError):
        logging.getLogger("perdure").warning(
            "a decider failed outside workflow code", exc_info=error
        )
    return encode_error(error)
