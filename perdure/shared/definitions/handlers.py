"""Definitions of the signal, query and update handlers of a workflow class."""

import inspect
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Concatenate, Literal, Protocol, Self, overload

from perdure.shared.definitions.wrappers import find_marker, wraps_async
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.limits import check_name

type HandlerKind = Literal["signal", "query", "update"]
type SignalMethod[*Ts] = Callable[[Any, *Ts], Coroutine[Any, Any, None] | None]
type QueryMethod[*Ts, R] = Callable[[Any, *Ts], R]
type UpdateMethod[*Ts, R] = UpdateProtocol[Callable[[*Ts], R]]

HANDLER_ATTRIBUTE = "__perdure_handler__"
VALIDATORS_ATTRIBUTE = "__perdure_validators__"  # of a class: validators by the update's id()


@dataclass(slots=True)
class Handler:
    kind: HandlerKind
    name: str
    signature: Signature
    function: Callable[..., Any] | None = None  # unbound; None if only the name is known
    is_async: bool = False
    validator: Callable[..., Any] | None = None


class UpdateProtocol[F](Protocol):
    @property
    def caller_signature(self) -> F: ...


class Update[**P, R, Returned](Protocol):
    """The static type of an update handler, which at run time is the function itself.

    Callers receive `R`. On an instance, the method returns `Returned`.
    """

    caller_signature: Callable[P, R]

    def validator[F: Callable[..., None]](self, check: F, /) -> F:
        """Registers `check`, which gets the update's arguments first and raises to reject it."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type, /) -> Callable[P, Returned]: ...


def _register_validator[F: Callable[..., None]](handler: Handler, check: F) -> F:
    """In a class body, registers `check` for that class only, so a base class is unaffected."""
    namespace = sys._getframe(1).f_locals
    is_class_body = "__qualname__" in namespace
    validators = namespace.setdefault(VALIDATORS_ATTRIBUTE, {}) if is_class_body else {}
    if handler.validator is not None or id(handler) in validators:
        raise TypeError(f"update {handler.name} already has a validator")
    if check.__name__ == getattr(handler.function, "__name__", None):
        label = f"the validator of update {handler.name}"
        raise TypeError(f"{label} must not be named {check.__name__}, or it replaces it")
    check_validator(handler, check)
    if is_class_body:
        validators[id(handler)] = check
    else:
        handler.validator = check
    return check


def check_validator(handler: Handler, check: Callable[..., Any]) -> None:
    label = f"the validator of update {handler.name}"
    check_synchronous(label, check)
    check_same_arguments(label, check, handler.signature)


def check_no_keyword_only(label: str, signature: Signature) -> None:
    for parameter in signature.parameters:
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            raise TypeError(
                f"{label} has the keyword-only parameter {parameter.name!r}; its arguments are "
                "positional, so make it an ordinary one or a field of a dataclass"
            )


def check_same_arguments(label: str, method: Callable[..., Any], expected: Signature) -> None:
    actual = Signature(label, method, method=True)
    requires_more = actual.min_arg_count > expected.min_arg_count
    if requires_more or actual.max_arg_count < expected.max_arg_count:
        names = ", ".join(["self", *(parameter.name for parameter in expected.parameters)])
        raise TypeError(f"{label} must take the same arguments as {expected.name}({names})")


def check_synchronous(label: str, function: Callable[..., Any]) -> None:
    """The decider checks at call time that `function` does not change the workflow's state."""
    if wraps_async(function):
        raise TypeError(f"{label} must be a plain def: it cannot await anything")
    _check_not_generator(label, function)


def _check_not_generator(label: str, function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{label} cannot be a generator")


def _define_handler[F: Callable[..., Any]](kind: HandlerKind, function: F, name: str | None) -> F:
    if not inspect.isfunction(function):
        raise TypeError(f"workflow.{kind} takes a method and name=, not {function!r}")
    name = check_name(f"a {kind}'s name", function.__name__ if name is None else name)
    label = f"{kind} {name}"
    if name.startswith("__"):
        raise ValueError(f"{label} cannot start with two underscores, which built-in names use")
    if hasattr(function, HANDLER_ATTRIBUTE):
        raise TypeError(f"{label} is already a {getattr(function, HANDLER_ATTRIBUTE).kind}")
    _check_not_generator(label, function)
    if not Signature(name, function).max_arg_count:
        raise TypeError(f"{label} must be a method of a workflow class, taking self")
    signature = Signature(name, function, method=True)
    check_no_keyword_only(label, signature)
    if kind == "query":
        check_synchronous(label, function)
    handler = Handler(kind, name, signature, function, inspect.iscoroutinefunction(function))
    # `functools.wraps` copies both attributes to the wrapper of an outer decorator.
    vars(function)[HANDLER_ATTRIBUTE] = handler
    if kind == "update":
        vars(function)["validator"] = partial(_register_validator, handler)
    return function


class Decorator(Protocol):
    def __call__[F: Callable[..., Any]](self, function: F, /) -> F: ...


class UpdateDecorator(Protocol):
    @overload
    def __call__[**P, R](
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> Update[P, R, Coroutine[None, None, R]]: ...
    @overload
    def __call__[**P, R](
        self, function: Callable[Concatenate[Any, P], R], /
    ) -> Update[P, R, R]: ...


@overload
def signal[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def signal(*, name: str | None = None) -> Decorator: ...
def signal(function: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Defines a method that receives a durable message and returns nothing."""
    decorator = partial(_define_handler, "signal", name=name)
    return decorator if function is None else decorator(function)


@overload
def query[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def query(*, name: str | None = None) -> Decorator: ...
def query(function: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Defines a method that reads the run's state and does not change it."""
    decorator = partial(_define_handler, "query", name=name)
    return decorator if function is None else decorator(function)


@overload
def update[**P, R](
    function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
) -> Update[P, R, Coroutine[None, None, R]]: ...
@overload
def update[**P, R](function: Callable[Concatenate[Any, P], R], /) -> Update[P, R, R]: ...
@overload
def update(*, name: str | None = None) -> UpdateDecorator: ...
def update(function: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Defines a method that changes the run's state and returns a result to its caller."""
    decorator = partial(_define_handler, "update", name=name)
    return decorator if function is None else decorator(function)


def find_handler(member: object) -> Handler | None:
    handler: Handler | None = find_marker(member, HANDLER_ATTRIBUTE)
    return handler


def resolve_handler(target: object, kind: HandlerKind) -> Handler:
    """Returns the handler of a decorated method, or an untyped handler for a name."""
    if isinstance(target, str):
        return _get_untyped_handler(kind, target)
    handler = getattr(target, HANDLER_ATTRIBUTE, None)
    if not isinstance(handler, Handler):
        label = getattr(target, "__qualname__", repr(target))
        raise TypeError(f"{label} is not marked with @workflow.{kind}")
    if handler.kind != kind:
        raise TypeError(f"{handler.name} is marked @workflow.{handler.kind}, not @workflow.{kind}")
    return handler


@lru_cache(maxsize=1024)
def _get_untyped_handler(kind: HandlerKind, name: str) -> Handler:
    check_name(f"a {kind}'s name", name)
    return Handler(kind, name, Signature.create_untyped(name))
