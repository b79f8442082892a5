"""The tagged forms of the standard library's value types that are not containers."""

import ipaddress
import pathlib
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

type TagFields = dict[str, Any]  # the keys of a tagged JSON object other than the tag


class ScalarCodec(NamedTuple):
    encode: Callable[[Any], TagFields]
    decode: Callable[[TagFields], Any]


def encode_time(value: datetime | time) -> TagFields:
    """Returns the ISO 8601 text and what it omits: the fold and the name of the time zone."""
    zone = value.tzinfo
    fields: TagFields = {"value": value.isoformat()}
    if value.fold:
        fields["fold"] = 1
    if isinstance(zone, ZoneInfo) and zone.key is not None:
        fields["zone"] = zone.key
    elif zone is not None and zone is not UTC:
        offset = zone.utcoffset(None)
        if offset is None:
            raise ValueError(f"its zone is a {type(zone).__name__}; use zoneinfo.ZoneInfo(name)")
        if type(zone) is timezone and zone.tzname(None) != timezone(offset).tzname(None):
            fields["name"] = zone.tzname(None)
    return fields


def _decode_time(cls: type[datetime | time], fields: TagFields) -> datetime | time:
    value = cls.fromisoformat(fields["value"])
    zone = value.tzinfo
    if "zone" in fields:
        zone = ZoneInfo(fields["zone"])
    elif "name" in fields:
        zone = timezone(value.utcoffset() or timedelta(), fields["name"])
    return value.replace(tzinfo=zone, fold=fields.get("fold", 0))


def _create_codec(encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> ScalarCodec:
    """Returns a codec for a type whose tagged form has only the key "value"."""
    return ScalarCodec(lambda value: {"value": encode(value)}, lambda data: decode(data["value"]))


def _encode_base64(value: bytes) -> str:
    return b64encode(value).decode()


def _encode_timedelta(value: timedelta) -> TagFields:
    """The seconds are for display. Decoding uses the microseconds, which are exact."""
    return {"value": value.total_seconds(), "microseconds": value // timedelta.resolution}


_STRING_TYPES = (
    *(Decimal, UUID, pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path())),
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
    *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
)
# If the hint names one of these types, pydantic parses the string, so it needs no tag.
PARSED_BY_PYDANTIC = frozenset({*_STRING_TYPES, date, datetime})

CODECS_BY_TYPE: dict[type, ScalarCodec] = {
    **{cls: _create_codec(str, cls) for cls in (*_STRING_TYPES, float, complex, ZoneInfo)},
    int: _create_codec(hex, lambda text: int(text, 16)),  # only if too long to print in decimal
    bytes: _create_codec(_encode_base64, lambda text: b64decode(text, validate=True)),
    bytearray: _create_codec(
        _encode_base64, lambda text: bytearray(b64decode(text, validate=True))
    ),
    date: _create_codec(date.isoformat, date.fromisoformat),
    Fraction: _create_codec(Fraction.as_integer_ratio, lambda pair: Fraction(pair[0], pair[1])),
    range: _create_codec(attrgetter("start", "stop", "step"), lambda args: range(*args)),
    timezone: _create_codec(
        lambda zone: zone.utcoffset(None).total_seconds(),
        lambda seconds: timezone(timedelta(seconds=seconds)),
    ),
    datetime: ScalarCodec(encode_time, lambda fields: _decode_time(datetime, fields)),
    time: ScalarCodec(encode_time, lambda fields: _decode_time(time, fields)),
    timedelta: ScalarCodec(
        _encode_timedelta, lambda fields: timedelta(microseconds=fields["microseconds"])
    ),
    re.Pattern: ScalarCodec(
        lambda pattern: {"value": pattern.pattern, "flags": pattern.flags},
        lambda fields: re.compile(fields["value"], fields["flags"]),
    ),
}
CODECS_BY_TAG = {cls.__name__: codec for cls, codec in CODECS_BY_TYPE.items()}
