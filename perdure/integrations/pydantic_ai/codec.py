"""Converts the library's values to JSON values, and back."""

from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai._event_registry import event_registry_version
from pydantic_core import PydanticSerializationError

from perdure.shared.protocol.value_types import LimitPolicy, RetryPolicy


def get_adapter(hint: Any) -> TypeAdapter[Any]:
    """An adapter would drop the fields of an event class that is defined after it is built."""
    return _build_adapter(hint, event_registry_version())


@lru_cache(maxsize=256)
def _build_adapter(hint: Any, registry_version: int) -> TypeAdapter[Any]:
    return TypeAdapter(hint)


class JsonCodec:
    def dump(self, tp: Any, value: Any) -> Any:
        return get_adapter(tp).dump_python(value, mode="json", by_alias=True)

    def load(self, tp: Any, payload: Any) -> Any:
        return get_adapter(tp).validate_python(payload)

    def dump_text(self, hint: Any, value: Any) -> str:
        return get_adapter(hint).dump_json(value, by_alias=True).decode()

    def load_text(self, hint: Any, text: str) -> Any:
        return get_adapter(hint).validate_json(text)

    def dump_reproducibly(self, hint: Any, value: Any) -> Any:
        """Returns the same JSON in every process, as replay requires of an activity's input."""
        adapter = get_adapter(hint)
        data = adapter.dump_python(value, mode="json", by_alias=True, fallback=_format_option)
        _sort_sets(adapter.dump_python(value, by_alias=True), data)
        return data


CODEC = JsonCodec()


def _format_option(value: object) -> str:
    """A tool's metadata may hold a `Retry` or a `Limit`, which only the workflow reads."""
    if isinstance(value, RetryPolicy | LimitPolicy | type):
        return repr(value)
    raise PydanticSerializationError(f"unknown type {type(value).__qualname__}")


def _sort_sets(value: Any, data: Any) -> None:
    """Sorts each list in `data` that is a set in `value`."""
    match value, data:
        case set() | frozenset(), list():
            data.sort(key=repr)
        case list() | tuple(), list():
            for member, member_data in zip(value, data, strict=False):
                _sort_sets(member, member_data)
        case dict(), dict():
            _sort_sets(list(value.values()), list(data.values()))
