"""A run's searchable attributes: their validation, their stored form and their sort keys."""

import keyword
import math
import struct
import unicodedata
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal

from msgspec import Struct

MAX_ATTRIBUTES = 50
MAX_NAME_LENGTH = 64
MAX_STRING_LENGTH = 256
INTEGER_RANGE = range(-(2**63), 2**63)


class StoredDatetime(Struct, frozen=True, gc=False):
    """A Redis Lua script cannot unpack msgpack's own timestamps."""

    datetime: str  # ISO 8601 in UTC, with microseconds, so that text order is time order


type AttributeValue = str | int | float | Decimal | bool | datetime
type StoredValue = str | int | float | bool | StoredDatetime
type StoredAttributes = tuple[tuple[str, StoredValue], ...]  # sorted by name


def update_attributes(
    attributes: StoredAttributes, changes: Mapping[str, AttributeValue | None]
) -> StoredAttributes:
    """Validates `changes` and applies them. A value of None removes an attribute."""
    if not isinstance(changes, Mapping):
        raise TypeError(f"attributes must be a dict, got {type(changes).__name__}")
    values = dict(attributes)
    for name, value in changes.items():
        _check_name(name)
        if value is None:
            values.pop(name, None)
        else:
            values[name] = to_stored_value(f"attribute {name!r}", value)
    if len(values) > MAX_ATTRIBUTES:
        raise ValueError(f"a run can have at most {MAX_ATTRIBUTES} attributes, got {len(values)}")
    return tuple(sorted(values.items()))


def _check_name(name: object) -> None:
    """An expression must be able to name the attribute, and Python normalizes identifiers."""
    if not isinstance(name, str):
        raise TypeError(f"an attribute's name must be a string, got {name!r:.60}")
    is_identifier = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    if not is_identifier or keyword.iskeyword(name) or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"an attribute's name must be a Python identifier of at most {MAX_NAME_LENGTH} "
            f"characters, and not a keyword, got {name!r:.80}"
        )


def to_stored_value(label: str, value: object) -> StoredValue:
    """`label` is the subject of the error message. An enum member is stored as its value."""
    match value:
        case bool():
            return value
        case str() if len(value) > MAX_STRING_LENGTH:
            problem = f"must have at most {MAX_STRING_LENGTH} characters, got {len(value):,}"
        case str():
            try:
                return value.encode().decode()
            except UnicodeEncodeError:
                problem = f"must be valid Unicode, got {value!r:.60}"
        case int() if int(value) in INTEGER_RANGE:
            return int(value)
        case int():
            problem = f"must fit in a signed 64-bit integer, got {value.bit_length()} bits"
        case float() | Decimal() if not math.isfinite(value):
            problem = f"must be a finite number, got {value}"
        case Decimal() if Decimal(repr(float(value))) != value:
            problem = f"is stored as a float, which would round {value!r:.60}"
        case float() | Decimal():
            return float(value)
        case datetime() if value.utcoffset() is None:
            problem = f"must have a time zone, got {value.isoformat()}"
        case datetime():
            return StoredDatetime(value.astimezone(UTC).isoformat(timespec="microseconds"))
        case {"datetime": str(text)}:  # the JSON form
            return to_stored_value(label, datetime.fromisoformat(text))
        case _:
            raise TypeError(
                f"{label} must be a string, a number, a boolean or a datetime, "
                f"got {type(value).__name__}"
            )
    raise ValueError(f"{label} {problem}")


def decode_attributes(attributes: StoredAttributes) -> dict[str, AttributeValue]:
    return {
        name: datetime.fromisoformat(value.datetime) if isinstance(value, StoredDatetime) else value
        for name, value in attributes
    }


def encode_sort_key(value: StoredValue) -> bytes:
    """Returns a letter for the type, and then bytes that sort like the value. None is 0 or 255."""
    match value:
        case bool():
            return b"b%d" % value
        case str():
            return b"s" + value.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")
        case StoredDatetime():
            return b"t" + value.datetime.encode()
    # The nearest float, and then the distance to it, which is at most 512 for a 64-bit integer.
    bits, remainder = int.from_bytes(struct.pack(">d", abs(value))), int(value) - int(float(value))
    return b"n%016x%03x" % (2**63 + (bits if value > 0 else -bits), 2_048 + remainder)
