"""The public exception classes. Their qualified names are stored in histories."""

from typing import Any
from weakref import WeakValueDictionary

# All subclasses of Failure by module and name. Decoding a failure never imports another.
FAILURE_CLASSES: WeakValueDictionary[tuple[str, str], type[Failure]] = WeakValueDictionary()


def truncate_line(text: str, limit: int = 300) -> str:
    """Returns `text` as one line of valid Unicode, for use in an error message."""
    line = " ".join(text[: limit + 1].split()).encode(errors="backslashreplace").decode()
    return f"{line[:limit]}..." if len(text) > limit else line


class PerdureError(Exception):
    """The base class of the errors that the engine raises."""


class Failure(Exception):
    """A business failure. It is never retried, and keeps its class in other processes."""

    def __init__(self, message: str = "", details: Any = None) -> None:
        super().__init__(message)
        self.message = message
        self.details = details

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        FAILURE_CLASSES[cls.__module__, cls.__qualname__] = cls


class CompensationFailed(Failure):
    """A saga's compensation failed. `details` has the reasons, `__cause__` the original error."""


class ActivityError(PerdureError):
    """An activity exhausted its attempts, timed out, or was lost with an unknown outcome."""

    def __init__(self, activity: str, type: str, message: str, traceback: str = "") -> None:
        super().__init__(f"activity {activity} failed: {type}: {message}")
        self.activity = activity
        self.type = type
        self.message = message
        self.traceback = traceback


class ChildError(PerdureError):
    """Another workflow failed, was cancelled or terminated, or could not be reached."""

    def __init__(self, workflow_id: str, message: str) -> None:
        super().__init__(f"workflow {workflow_id} {message}")
        self.workflow_id = workflow_id
        self.message = message


class RemoteError(PerdureError):
    """Represents an exception from another process, as the `__cause__` of a local one."""

    def __init__(
        self, type: str, message: str, traceback: str = "", lineage: tuple[str, ...] = ()
    ) -> None:
        super().__init__(f"{type}: {message}" if message else type)
        self.type = type
        self.message = message
        self.traceback = traceback
        self.lineage = lineage


class TaskFailed(Failure):
    """A task stopped its graph's run: it returned `FAILED_STOP`, or its last attempt failed."""

    def __init__(self, task_id: str, reason: str) -> None:
        super().__init__(f"task {task_id!r} failed: {reason}")
        self.task_id = task_id


class GraphError(PerdureError, ValueError):
    """A graph definition is malformed or cannot be run."""


class AppError(PerdureError):
    """An app cannot be imported, or its definitions are inconsistent."""


class PayloadError(PerdureError, ValueError):
    """A value cannot be encoded or decoded unchanged, or is too large."""


class SettingsError(PerdureError):
    """A setting is missing, contradictory or unsafe."""


class WorkflowFailed(PerdureError):
    """The run closed without a result. `__cause__` is the reason."""


class WorkflowCancelled(PerdureError):
    pass


class WorkflowTerminated(WorkflowFailed):
    pass


class WorkflowTimedOut(WorkflowFailed):
    pass


class WorkflowStuck(PerdureError):
    """Decision tasks keep failing. The run keeps its state and resumes with fixed code."""


class AlreadyStarted(PerdureError):
    pass


class MessageIdConflict(PerdureError):
    """The id of a signal or an update was already used with another handler or other arguments."""


class WorkflowNotFound(PerdureError):
    pass


class WorkflowClosed(PerdureError):
    """The request needs an open run."""


class WorkflowOpen(PerdureError):
    """The request needs a closed run."""


class StaleToken(PerdureError):
    """The attempt that the task token identifies has ended."""


class RepairRefused(PerdureError):
    """A retry or a fork is impossible, or would be unsafe unless forced."""


class UnknownWorkflow(PerdureError):
    """No decider has ever registered this workflow type."""


class SignalRejected(PerdureError):
    """No announced build has a handler that takes the signal, and no event was written."""


class UpdateRejected(PerdureError):
    """The validator rejected the update, and no event was written."""


class QueryFailed(PerdureError):
    pass


class InvalidExpression(PerdureError, ValueError):
    """A `where` expression is malformed or too large. `position` is an index into its text."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


class InvalidCursor(PerdureError, ValueError):
    """A cursor is malformed, belongs to another stream, or refers to items that were deleted."""


class LimitExceeded(PerdureError):
    pass


class Unavailable(PerdureError):
    """A server is unreachable, and the call had no effect."""


class OutcomeUnknown(Unavailable):
    """The call may have taken effect, in whole or in part."""
