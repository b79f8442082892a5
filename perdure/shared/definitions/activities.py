"""Activity definitions: functions that a workflow calls and a worker executes."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self, TypedDict, Unpack, overload

from msgspec.structs import replace

from perdure.shared.definitions.options import Duration, Limit, Retry, check_version, to_ms
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.limits import check_count, check_name, check_priority
from perdure.shared.protocol.value_types import ANY_QUEUE, ActivitySpec, LimitPolicy

TIMEOUT_OPTIONS = ("timeout", "total_timeout", "queue_timeout", "heartbeat_timeout")


class CallOptions(TypedDict, total=False):
    queue: str
    retry: Retry
    timeout: Duration | None  # for one attempt
    total_timeout: Duration | None
    queue_timeout: Duration | None
    heartbeat_timeout: Duration | None
    priority: int  # Higher values are dispatched first.
    delay: Duration
    limit: Limit | None
    idempotent: bool  # False means that the activity starts at most once.


class ActivityDefinition[**P, R]:
    def __init__(
        self,
        spec: ActivitySpec,
        signature: Signature,
        function: Callable[..., Any] | None = None,
        concurrency: int | None = None,
        process: bool = False,
    ) -> None:
        if function is not None:
            functools.update_wrapper(self, function, updated=())
        inspect.markcoroutinefunction(self)
        self.original = self  # the definition without `with_options` overrides
        self.name = spec.name
        self.version = spec.version
        self.spec = spec
        self.signature = signature
        self.function = function
        self.is_async = is_async(function)
        self.concurrency = concurrency
        self.process = process
        self.overrides: tuple[str, ...] = ()  # the fields of `spec` that `with_options` has set

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """In a workflow, schedules the activity and awaits its result. Elsewhere, calls it."""
        result: R
        if schedule := getattr(asyncio.get_running_loop(), "schedule_activity", None):
            result = await schedule(self, args, kwargs)
        elif self.function is None:
            raise RuntimeError(f"activity.named({self.name!r}) can be called only in a workflow")
        elif self.is_async:
            result = await self.function(*args, **kwargs)
        else:
            result = await asyncio.to_thread(self.function, *args, **kwargs)
            if inspect.isawaitable(result):
                result = await result
        return result

    def with_options(self, **options: Unpack[CallOptions]) -> Self:
        """Returns a copy of this activity whose calls use `options`."""
        definition = copy.copy(self)
        changes = _convert_options(self.spec, options)
        definition.spec, definition.overrides = (
            replace(self.spec, **changes),
            (*self.overrides, *changes),
        )
        return definition

    def __repr__(self) -> str:
        return f"<activity {self.name}>"


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or (
        callable(function) and inspect.iscoroutinefunction(type(function).__call__)
    )


def _check_not_method(function: Callable[..., Any], signature: Signature) -> None:
    """Recognizes a method by its first parameter, since its class does not exist yet."""
    name, first = signature.name, next(iter(signature.parameters), None)
    if first and first.name == "self":
        raise TypeError(
            f"activity {name} is a method; define it on an instance, "
            f"as in activity.define(service.{name})"
        )
    if first and first.name == "cls" and first.annotation is first.empty:
        scope = function.__qualname__.split(".")[-2:-1] if inspect.isfunction(function) else []
        if scope not in ([], ["<locals>"]):
            raise TypeError(format_class_method_error(name))


def format_class_method_error(name: str) -> str:
    return (
        f"activity {name} is a class method; make it a static method, "
        f"or define it on the class, as in activity.define(Service.{name})"
    )


def apply_options(spec: ActivitySpec, options: CallOptions) -> ActivitySpec:
    return replace(spec, **_convert_options(spec, options))


def _convert_options(spec: ActivitySpec, options: CallOptions) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    value: Any
    for option, value in options.items():
        if option in TIMEOUT_OPTIONS:
            timeout_ms = None if value is None else to_ms(option, value, allow_zero=False)
            changes[f"{option}_ms"] = timeout_ms
        elif option == "delay":
            changes["delay_ms"] = to_ms(option, value)
        elif option == "queue":
            changes[option] = check_queue("a queue's name", value)
        elif option == "priority":
            changes[option] = check_priority(value)
        elif option == "retry":
            changes[option] = _check_type(option, value, Retry).policy
        elif option == "limit":
            changes[option] = check_limit(value)
        elif option == "idempotent":
            changes[option] = _check_type(option, value, bool) and spec.idempotent
        else:
            known = ", ".join(CallOptions.__annotations__)
            raise TypeError(f"{option!r} is not an option of an activity call; expected {known}")
    return changes


def check_queue(label: str, queue: str) -> str:
    if queue == ANY_QUEUE:
        raise ValueError(f"{label} {queue!r} is reserved")
    return check_name(label, queue)


def check_limit(limit: Limit | None) -> LimitPolicy | None:
    return None if limit is None else _check_type("limit", limit, Limit).policy


def _check_type[T](option: str, value: object, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type):
        raise TypeError(f"{option} must be a {expected_type.__name__}, not {value!r}")
    return value


def _build_spec(name: str, version: str, options: CallOptions) -> ActivitySpec:
    spec = ActivitySpec(check_name("an activity's name", name), check_version(version))
    return apply_options(spec, options)


class ActivityDecorator(Protocol):
    @overload
    def __call__[**P, R](
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> ActivityDefinition[P, R]: ...
    @overload
    def __call__[**P, R](self, function: Callable[P, R], /) -> ActivityDefinition[P, R]: ...


@overload
def define_activity[**P, R](
    function: Callable[P, Coroutine[Any, Any, R]], /
) -> ActivityDefinition[P, R]: ...
@overload
def define_activity[**P, R](function: Callable[P, R], /) -> ActivityDefinition[P, R]: ...
@overload
def define_activity(
    *,
    name: str | None = None,
    version: str = "",
    concurrency: int | None = None,
    process: bool = False,
    **options: Unpack[CallOptions],
) -> ActivityDecorator: ...
def define_activity(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    version: str = "",
    concurrency: int | None = None,
    process: bool = False,
    **options: Unpack[CallOptions],
) -> Any:
    """Defines a function as an activity. A plain `def` runs in a thread.

    `concurrency` limits its attempts on each worker, and `process` runs it in a subprocess that
    can be killed. The other options are the defaults for its calls.
    """
    if concurrency is not None:
        check_count("concurrency", concurrency)
    _check_type("process", process, bool)

    def create_definition(function: Callable[..., Any]) -> ActivityDefinition[..., Any]:
        if isinstance(function, classmethod):
            raise TypeError(format_class_method_error(function.__name__))
        if isinstance(function, staticmethod):
            function = function.__func__
        if not callable(function) or isinstance(function, type | ActivityDefinition):
            raise TypeError(f"activity.define takes a function and named options, not {function!r}")
        activity_name = getattr(function, "__name__", None) if name is None else name
        if activity_name is None:
            raise TypeError(f"{function!r} has no __name__; pass name=")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"activity {activity_name} is a generator; return a list instead")
        spec = _build_spec(activity_name, version, options)
        signature = Signature(activity_name, function)
        _check_not_method(function, signature)
        return ActivityDefinition(spec, signature, function, concurrency, process)

    return create_definition if function is None else create_definition(function)


@overload
def create_named_activity[R](
    name: str, *, returns: type[R], version: str = "", **options: Unpack[CallOptions]
) -> ActivityDefinition[..., R]: ...
@overload
def create_named_activity(
    name: str, *, returns: Any = ..., version: str = "", **options: Unpack[CallOptions]
) -> ActivityDefinition[..., Any]: ...
def create_named_activity(
    name: str, *, returns: Any = Any, version: str = "", **options: Unpack[CallOptions]
) -> ActivityDefinition[..., Any]:
    """Refers to an activity that is defined elsewhere. Its result is decoded as `returns`."""
    spec, signature = _build_spec(name, version, {}), Signature.create_untyped(name, returns)
    return ActivityDefinition[..., Any](spec, signature).with_options(**options)
