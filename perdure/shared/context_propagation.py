"""Carries the values of registered context variables from a caller to the code that it causes.

A context is a JSON object with one encoded value per variable name. A process forwards the names
that it has not registered, so a role or build that does not know a variable loses nothing.
"""

from collections.abc import Mapping
from contextvars import Context, ContextVar, copy_context
from typing import Any, NamedTuple

import msgspec

from perdure.shared.errors import PayloadError, truncate_line
from perdure.shared.payloads.codec import decode, encode
from perdure.shared.protocol.limits import check_name

MAX_CONTEXT_BYTES = 16 * 1024
_UNSET: Any = object()


class _Received(NamedTuple):
    encoded: dict[str, msgspec.Raw]  # by name
    values: dict[ContextVar[Any], object]  # of the registered variables, as they were decoded


_hints: dict[ContextVar[Any], Any] = {}
_received = ContextVar("perdure.context", default=_Received({}, {}))  # noqa: B039 (never mutated)
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def propagate_context[T](variable: ContextVar[T], *, hint: Any = Any) -> ContextVar[T]:
    """Sends the variable's value with each call, under the variable's name. Returns `variable`.

    `hint` is the type as which a value is validated and decoded, as for a parameter.
    """
    if not isinstance(variable, ContextVar):
        raise TypeError(f"variable must be a ContextVar, got {truncate_line(repr(variable))}")
    check_name("a context variable's name", variable.name)
    _hints[variable] = hint
    return variable


def capture_context() -> str | None:
    """Returns the current context, or None if it is empty."""
    encoded, values = _received.get()
    if not (_hints or encoded):
        return None
    encoded = dict(encoded)
    for variable, hint in list(_hints.items()):
        if (value := variable.get(_UNSET)) is not values.get(variable, _UNSET):
            encoded[variable.name] = msgspec.Raw(encode(value, hint, _format_label(variable.name)))
    if not encoded:
        return None
    payload = msgspec.json.encode(dict(sorted(encoded.items())))
    if len(payload) > MAX_CONTEXT_BYTES:
        largest = max(encoded, key=lambda name: len(encoded[name]))
        raise PayloadError(
            f"the context is {len(payload):,} bytes, over the limit of {MAX_CONTEXT_BYTES:,}; "
            f"its largest variable is {largest!r}"
        )
    return payload.decode()


def restore_context(payload: str | None) -> None:
    """Sets the variables that `payload` has, and keeps the others. May raise `PayloadError`."""
    if payload is not None:
        try:
            encoded = _decode_object(payload)
        except msgspec.MsgspecError:
            raise PayloadError(f"the context cannot be decoded: {truncate_line(payload)}") from None
        _set_variables(encoded)


def set_context_values(values: Mapping[str, Any]) -> None:
    """Sets variables by name to plain JSON data, as from a command line or an HTTP request."""
    for name in values:
        check_name("a context variable's name", name)
    _set_variables({n: msgspec.Raw(encode(v, Any, _format_label(n))) for n, v in values.items()})


def copy_unpropagated_context() -> Context:
    """Returns a copy of the current context in which no propagated variable is set."""
    context = Context()
    for variable, value in copy_context().items():
        if variable not in _hints and variable is not _received:
            context.run(variable.set, value)
    return context


def _set_variables(encoded: dict[str, msgspec.Raw]) -> None:
    values = {
        variable: decode(str(encoded[variable.name], "utf-8"), hint, _format_label(variable.name))
        for variable, hint in list(_hints.items())
        if variable.name in encoded
    }
    for variable, value in values.items():
        variable.set(value)
    previous = _received.get()
    _received.set(_Received(previous.encoded | encoded, previous.values | values))


def _format_label(name: str) -> str:
    return f"context variable {name!r}"
