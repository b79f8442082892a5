"""Keeps the digits of external JSON numbers, so that 19.90 reaches a `Decimal` hint unchanged."""

from math import isfinite
from typing import Any, Self

import msgspec


class ExactNumber(float):
    """A float that is encoded as its source text. Pydantic builds a `Decimal` from its `str`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def _parse_stored_float(text: str) -> float:
    """Returns an `ExactNumber` unless a float would be encoded as the same `text`."""
    number = float(text)
    if not isfinite(number):
        raise ValueError("Number out of range")
    return number if write_json(number).decode() == text else ExactNumber(text)


def parse_float_literal(text: str) -> float:
    """Parses an external number. `20.0` becomes `20.0e0`, to distinguish it from a stored float."""
    return _parse_stored_float(f"{text}e0" if text.endswith(".0") else text)


def _encode_exact_number(value: object) -> msgspec.Raw:
    if type(value) is not ExactNumber:
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return msgspec.Raw(value.text)


class _ExactNumberFound(Exception):
    """Signals from a shared decoder's hook, because creating a decoder for each call is slow."""


def _parse_ordinary_float(text: str) -> float:
    if type(number := _parse_stored_float(text)) is ExactNumber:
        raise _ExactNumberFound
    return number


write_json = msgspec.json.Encoder(enc_hook=_encode_exact_number).encode
_decode_ordinary_floats = msgspec.json.Decoder(float_hook=_parse_ordinary_float).decode
_decode_exact_numbers = msgspec.json.Decoder(float_hook=_parse_stored_float).decode


def read_exact_json(text: str | bytes) -> tuple[Any, bool]:
    """Returns the parsed data, and whether it contains an `ExactNumber`."""
    try:
        return _decode_ordinary_floats(text), False
    except _ExactNumberFound:
        return _decode_exact_numbers(text), True
