"""The types that an application stores through its own functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from perdure.shared.payloads.qualified_names import get_stored_class_name
from perdure.shared.protocol.limits import check_name


class RegisteredType(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    parse: Callable[[Any], Any]


TYPES_BY_CLASS: dict[type, RegisteredType] = {}
TYPES_BY_NAME: dict[str, RegisteredType] = {}


def register_type[T](
    cls: type[T],
    *,
    name: str,
    encode: Callable[[T], Any],
    decode: Callable[[Any], T],
    parse: Callable[[Any], T] | None = None,
) -> None:
    """Stores each instance of exactly `cls` as `encode(value)`: JSON values or bytes.

    `name` is stored with the data. Replay compares payloads, so `encode` must be deterministic.
    `parse` converts plain JSON, as from the command line, for a hint of `cls`.
    The default is `decode`.
    """
    from perdure.shared.payloads.codec.scalars import CODECS_BY_TYPE

    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, got {cls!r}")
    if cls.__module__ == "builtins" or cls in CODECS_BY_TYPE:
        raise ValueError(f"cls {cls.__name__} is a built-in type, which cannot be registered")
    functions = encode, decode, decode if parse is None else parse
    if not all(map(callable, functions)):
        raise TypeError(f"encode, decode and parse must be callable, got {functions!r}")
    # A reloaded module or a notebook cell registers a new class with the same qualified name.
    other = TYPES_BY_NAME.get(check_name("name", name))
    if other is not None and get_stored_class_name(other.cls) != get_stored_class_name(cls):
        raise ValueError(f"name {name!r} is already registered for {other.cls.__qualname__}")
    TYPES_BY_CLASS[cls] = TYPES_BY_NAME[name] = RegisteredType(cls, name, *functions)
