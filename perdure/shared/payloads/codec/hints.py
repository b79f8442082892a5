"""Derives from a type hint the hints of the items, values and fields that it describes."""

import typing
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, repeat
from types import GenericAlias, NoneType
from typing import Annotated, Any, Never, NoReturn, TypeAliasType, TypeVar, get_args, get_origin

import msgspec

if typing.TYPE_CHECKING:
    from pydantic import TypeAdapter

EXACT_SCALAR_TYPES = frozenset({int, str, bool, NoneType})  # JSON has no NaN, so not float


def normalize_hint(hint: Any) -> Any:
    if hint is None:
        return NoneType
    if hint is object or hint is Never or hint is NoReturn or isinstance(hint, TypeVar):
        return Any
    if get_origin(hint) is Iterable:  # Pydantic would return a single-use iterator.
        return GenericAlias(Sequence, get_args(hint))
    return hint


def is_plain(hint: Any) -> bool:
    """Returns whether `hint` names only JSON's own types."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None:
        return any(hint is cls for cls in (Any, None, float, list, dict, *EXACT_SCALAR_TYPES))
    if origin is dict and arguments[:1] != (str,):
        return False
    return origin in (list, dict, typing.Union) and all(map(is_plain, arguments))


def create_plain_decoder(hint: Any) -> Callable[[str | bytes], Any] | None:
    try:
        return msgspec.json.Decoder(hint).decode if is_plain(hint) else None
    except TypeError:  # Msgspec rejects a union of two list types or two dict types.
        return None


def create_type_adapter(hint: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    # Pydantic rejects `config` for a dataclass, but accepts it for an alias of one.
    type Value = hint
    # Arbitrary types are those that only the tags support, such as range.
    return TypeAdapter(Value, config={"arbitrary_types_allowed": True, "allow_inf_nan": True})


def list_union_members(hint: Any) -> list[Any]:
    """Flattens unions, unwraps aliases, `NewType` and `Annotated`, and omits None."""
    if hint is Any or (type(hint) is type and hint is not object and hint is not NoneType):
        return [hint]
    hint = normalize_hint(hint)
    if isinstance(hint, TypeAliasType):
        return list_union_members(hint.__value__)
    if isinstance(hint, typing.NewType):
        return list_union_members(hint.__supertype__)
    origin = get_origin(hint)
    if isinstance(origin, TypeAliasType):
        return list_union_members(origin)
    if origin is Annotated:
        return list_union_members(get_args(hint)[0])
    if origin is typing.Union:
        return [member for argument in get_args(hint) for member in list_union_members(argument)]
    return [] if hint is NoneType else [hint]


def get_class(hint: Any) -> Any:
    return hint if isinstance(hint, type) else get_origin(hint) or hint


def iter_item_hints(hint: Any) -> Iterable[Any]:
    """Returns an infinite iterator of the hints for the items of a list, tuple or set."""
    arguments = get_args(hint)
    if get_origin(hint) is tuple and ... not in arguments:
        return chain(arguments, repeat(Any))
    return repeat(arguments[0] if arguments else Any)


def get_value_hint(mapping_hint: Any) -> Any:
    arguments = get_args(mapping_hint)
    return arguments[1] if len(arguments) == 2 else Any


@lru_cache(maxsize=4096)
def get_field_hints(cls: Any) -> dict[str, Any]:
    """Returns the hint of each field of a model, a dataclass, a named tuple or a TypedDict."""
    if hasattr(cls, "__pydantic_fields__"):
        return {name: field.annotation for name, field in cls.__pydantic_fields__.items()}
    try:
        return typing.get_type_hints(cls)
    except NameError:
        return {}


def format_hint(hint: Any) -> str:
    return hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
