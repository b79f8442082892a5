"""Reads `run`, the handlers and the validators from a workflow class, as Python resolves them.

The decider calls the class's own attribute, so an override or an outer decorator is never skipped.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

from perdure.shared.definitions.handlers import (
    HANDLER_ATTRIBUTE,
    VALIDATORS_ATTRIBUTE,
    Handler,
    check_synchronous,
    check_validator,
    find_handler,
)
from perdure.shared.definitions.wrappers import has_type, iter_functions, iter_wrapped


def to_method(label: str, member: Any) -> Callable[..., Any]:
    """Returns a function that calls the class attribute `member` on its first argument."""
    if type(member) is FunctionType:
        return member
    is_method = callable(member) and hasattr(type(member), "__get__")
    if not is_method or has_type(member, staticmethod):
        raise TypeError(f"{label} must be a method that takes self, got a {type(member).__name__}")

    @functools.wraps(member)
    def call_member(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return member.__get__(self, type(self))(*args, **kwargs)

    return call_member


def collect_handlers(cls: type) -> list[Handler]:
    members = {name: member for base in cls.__mro__[-2::-1] for name, member in vars(base).items()}
    handlers: dict[tuple[str, str], Handler] = {}
    declarations: dict[tuple[str, str], object] = {}
    for attribute, member in members.items():
        if declared := find_handler(member):
            key = (declared.kind, declared.name)
            if declarations.setdefault(key, member) is not member:
                raise TypeError(f"{cls.__name__} has two {declared.kind} handlers {key[1]!r}")
            handlers[key] = _bind_handler(cls, attribute, member, declared)
        elif member is not None:  # None removes an inherited handler
            _check_not_hiding_handler(cls, attribute, member)
    return list(handlers.values())


def _bind_handler(cls: type, attribute: str, member: object, declared: Handler) -> Handler:
    function = to_method(f"{cls.__name__}.{attribute}", member)
    if declared.kind == "query":
        check_synchronous(f"query {declared.name}", function)
    handler = replace(declared, function=function, is_async=inspect.iscoroutinefunction(function))
    if declared.kind == "update" and (validator := _find_validator(cls, attribute)):
        check_validator(handler, validator)
        handler.validator = validator
    return handler


def _iter_declared_handlers(cls: type, attribute: str) -> Iterator[Handler]:
    """Yields the handler that each class of the MRO declares as `attribute`."""
    return filter(None, (find_handler(vars(base).get(attribute)) for base in cls.__mro__))


def _find_validator(cls: type, attribute: str) -> Callable[..., Any] | None:
    """Returns the validator of the update `attribute`, or else of an update that it overrides."""
    updates = list(_iter_declared_handlers(cls, attribute))
    for base in cls.__mro__:
        registered = vars(base).get(VALIDATORS_ATTRIBUTE, {})
        for update in updates:
            if check := registered.get(id(update)):
                label = f"the validator {check.__name__} of {cls.__name__}"
                return to_method(label, _resolve_override(cls, base, check))
    return next((update.validator for update in updates if update.validator), None)


def _resolve_override(cls: type, owner: type, check: Callable[..., Any]) -> object:
    """Returns what `cls` has under the name that the validator `check` has in the class `owner`."""
    for name, member in vars(owner).items():
        is_wrapper = name.endswith(check.__name__) and _holds(member, check)
        if member is check or is_wrapper:
            subclass = next(base for base in cls.__mro__ if name in vars(base))
            override = vars(subclass)[name]
            # A subclass may reuse a name such as `_` for the validator of another update.
            other_checks = vars(subclass).get(VALIDATORS_ATTRIBUTE, {}).values()
            return member if any(_holds(override, other) for other in other_checks) else override
    return check


def _holds(wrapper: object, function: object) -> bool:
    return any(value is function for value in iter_wrapped(wrapper))


def _check_not_hiding_handler(cls: type, attribute: str, member: object) -> None:
    """A member that replaces a handler would remove it, so its messages would be rejected."""
    label = f"{cls.__name__}.{attribute}"
    if overridden := next(_iter_declared_handlers(cls, attribute), None):
        kind = overridden.kind
        raise TypeError(f"{label} overrides a {kind} handler, so it needs @workflow.{kind} too")
    for function in iter_functions(member):
        handler = vars(function).get(HANDLER_ATTRIBUTE)
        if handler and any(inner.__name__ == attribute for inner in iter_functions(function)):
            raise TypeError(
                f"{label} is hidden by a decorator above @workflow.{handler.kind}; that decorator "
                "must return a method that takes self, and use functools.wraps"
            )
