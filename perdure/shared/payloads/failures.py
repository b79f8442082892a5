"""Converts exceptions to `FailureInfo` and back.

A `Failure` is decoded as the first class in its MRO that this process has defined, with its
attributes. Decoding neither calls the constructor nor imports a module.
"""

import asyncio
import traceback
from contextlib import suppress
from typing import Any

import msgspec

from perdure.shared import errors
from perdure.shared.errors import ActivityError, Failure, PayloadError, RemoteError
from perdure.shared.payloads import codec
from perdure.shared.payloads.codec.errors import format_value
from perdure.shared.payloads.qualified_names import get_stored_class_name
from perdure.shared.protocol.value_types import FailureInfo

MAX_MESSAGE_LENGTH = 8_000
MAX_TRACEBACK_LENGTH = 16_000
# These two limits apply to the total for an exception, its causes and its group members.
MAX_DETAILS_LENGTH = 256_000
MAX_EXCEPTION_COUNT = 32

_RUN_FAILURES = (Failure, ActivityError, errors.ChildError, TimeoutError, asyncio.CancelledError)
_RUN_FAILURES_BY_NAME = {get_stored_class_name(cls): cls for cls in _RUN_FAILURES}
_NON_RETRYABLE = (Failure, PayloadError, BaseExceptionGroup)  # A group depends on its members.
_library_run_failures: list[type[Exception]] = []


class ClassifiedError(RemoteError):
    """Stands for a library's error, with an integration's decision on how to retry it."""

    is_retryable = True
    retry_after_ms = 0


def register_run_failure(cls: type[Exception]) -> None:
    """Makes a library's error fail a run, instead of making it stuck."""
    _library_run_failures.append(cls)


def is_run_failure(error: BaseException) -> bool:
    """Returns whether `error` is an expected outcome that closes a run, rather than a bug."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_run_failure, error.exceptions))
    return isinstance(error, (*_RUN_FAILURES, *_library_run_failures))


def summarize_failure(info: FailureInfo) -> str:
    return errors.truncate_line(f"{info.type}: {info.message}" if info.message else info.type, 500)


def encode_failure(error: BaseException) -> FailureInfo:
    """Never raises, even if the attributes or methods of `error` do."""
    return _FailureEncoder().encode(error)


class _FailureEncoder:
    """Tracks the limits that an exception shares with its causes and group members."""

    def __init__(self) -> None:
        self._visited: list[BaseException] = []
        self._remaining_length = MAX_DETAILS_LENGTH

    def encode(self, error: BaseException) -> FailureInfo:
        self._visited.append(error)
        if isinstance(error, RemoteError):
            type_name, lineage, stack_trace = error.type, error.lineage, error.traceback
        else:
            type_name, stack_trace = type(error).__name__, _format_traceback(error)
            lineage = tuple(map(get_stored_class_name, type(error).__mro__[:-1]))
        message = _get_message(error)
        details = self._encode_details(error, message) if isinstance(error, _RUN_FAILURES) else None
        members = self._encode_members(error) if isinstance(error, BaseExceptionGroup) else ()
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return FailureInfo(
            type=_truncate_middle(type_name, 256),
            message=_truncate_middle(message, MAX_MESSAGE_LENGTH),
            details=details,
            traceback=_truncate_middle(stack_trace, MAX_TRACEBACK_LENGTH),
            lineage=tuple(_truncate_middle(name, 512) for name in lineage[:64]),
            retryable=_is_retryable(error),
            cause=self.encode(cause) if cause is not None and self._can_include(cause) else None,
            members=members,
            retry_after_ms=error.retry_after_ms if isinstance(error, ClassifiedError) else 0,
        )

    def _encode_members(self, group: BaseExceptionGroup[Any]) -> tuple[FailureInfo, ...]:
        """One member of each type has priority, for `except*` and for the retry policy."""
        members = group.exceptions
        first_indexes = {type(member): index for index, member in reversed([*enumerate(members)])}
        encoded = {}
        for index in dict.fromkeys([*sorted(first_indexes.values()), *range(len(members))]):
            # A group cannot be empty, so its first member may exceed the limit, up to twofold.
            is_required = index == 0 and len(self._visited) <= 2 * MAX_EXCEPTION_COUNT
            if is_required or self._can_include(members[index]):
                encoded[index] = self.encode(members[index])
        return tuple(encoded[index] for index in sorted(encoded))

    def _can_include(self, error: BaseException) -> bool:
        return len(self._visited) < MAX_EXCEPTION_COUNT and id(error) not in map(id, self._visited)

    def _encode_details(self, error: BaseException, message: str) -> str | None:
        """Returns the attributes as a JSON object, with a repr for each that cannot be stored."""
        attributes = dict(vars(error))
        for base in type(error).__mro__:
            for name in vars(base).get("__slots__", ()):
                with suppress(Exception):
                    attributes[name] = getattr(error, name)
        if error.args not in ((message,), ()):
            attributes["args"] = error.args
        if isinstance(error, Failure):  # Omits the values that decoding restores by default.
            if type(attributes.get("message")) is str and attributes["message"] == message:
                del attributes["message"]
            if attributes.get("details") is None:
                attributes.pop("details", None)
        fields = {}
        for name, value in list(attributes.items())[:256]:
            if isinstance(name, str) and _is_stored_attribute(name):
                try:
                    text = codec.encode(value)
                except Exception:
                    text = None
                if text is None or len(text) > self._remaining_length:
                    text = codec.encode(format_value(value))
                self._remaining_length -= len(text)
                fields[_truncate_middle(name, 256)] = msgspec.Raw(text)
        return msgspec.json.encode(fields).decode() if fields else None


def _is_stored_attribute(name: str) -> bool:
    return name == "__notes__" or not name.startswith("__")


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(lambda member: not isinstance(member, _NON_RETRYABLE)) is not None
    if isinstance(error, ClassifiedError):
        return error.is_retryable
    return not isinstance(error, _NON_RETRYABLE)


def _get_message(error: BaseException) -> str:
    try:
        return error.message if isinstance(error, RemoteError | BaseExceptionGroup) else str(error)
    except Exception:
        return f"<{type(error).__name__} that cannot be printed>"


def _format_traceback(error: BaseException) -> str:
    """Formats `error` and its causes, after its original traceback if it was decoded."""
    remote = vars(error).get("__remote_traceback__", "")
    if error.__traceback__ is None:
        return str(remote)
    local = ""
    with suppress(Exception):
        local = "".join(traceback.format_exception(error, limit=-64))
    return f"{remote}\nIt was raised again here:\n\n{local}" if remote else local


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) > max_length:
        half = max_length // 2 - 20
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters cut] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def decode_failure(info: FailureInfo) -> BaseException:
    error: BaseException
    if info.members:
        error = BaseExceptionGroup(info.message, list(map(decode_failure, info.members)))
    else:
        remote_fields = (info.type, info.message, info.traceback, info.lineage)
        error = _decode_known_class(info) or RemoteError(*remote_fields)
    if info.cause is not None:
        object.__setattr__(error, "__cause__", decode_failure(info.cause))
    return error


def build_activity_error(activity: str, info: FailureInfo) -> BaseException:
    """Returns the exception to raise in a workflow after the last attempt of `activity` failed."""
    cause = decode_failure(info)
    is_failure = isinstance(cause, Failure | ExceptionGroup) and is_run_failure(cause)
    if is_failure and not _is_retryable(cause):
        return cause
    error = ActivityError(activity, info.type, info.message, info.traceback)
    error.__cause__ = cause
    return error


def _decode_known_class(info: FailureInfo) -> BaseException | None:
    for name in info.lineage:
        if (cls := _RUN_FAILURES_BY_NAME.get(name) or _find_failure_class(name)) is not None:
            with suppress(Exception):
                return _create_exception(cls, info)
    return None


def _find_failure_class(name: str) -> type[Failure] | None:
    """Falls back to a suffix match, because one file may be loaded as `shop.app` or as `app`."""
    suffix_match = None
    for cls in reversed(list(errors.FAILURE_CLASSES.values())):
        if name.endswith(f".{cls.__qualname__}"):
            local_name = get_stored_class_name(cls)
            if local_name == name:
                return cls
            if local_name.endswith(f".{name}") or name.endswith(f".{local_name}"):
                suffix_match = suffix_match or cls
    return suffix_match


def _create_exception(cls: type[BaseException], info: FailureInfo) -> BaseException:
    # A custom `__new__` may require arguments, so this calls that of the nearest built-in base.
    builtin_base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin_base.__new__(cls)
    attributes: dict[str, Any] = {"args": (info.message,) if info.message else ()}
    if isinstance(error, Failure):
        attributes |= {"message": info.message, "details": None}
    try:
        stored = msgspec.json.decode(info.details or "{}", type=dict[str, msgspec.Raw])
    except msgspec.MsgspecError:
        stored, attributes["details"] = {}, info.details
    for name in filter(_is_stored_attribute, stored):
        text = str(stored[name], "utf-8")
        try:
            attributes[name] = codec.decode(text)
        except PayloadError:
            attributes[name] = codec.to_plain(text)
    if info.traceback:
        attributes["__remote_traceback__"] = info.traceback
    for name, value in attributes.items():
        with suppress(Exception):  # The attribute may be a read-only property.
            object.__setattr__(error, name, value)
    return error
