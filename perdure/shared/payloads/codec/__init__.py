"""Encodes user values as JSON text according to their type hints, and decodes them.

`Codec.encode` first checks the value's size and depth (`value_inspection`). It then takes the first
of these paths whose output decodes to an equal value of the same type:

1. Plain: msgspec writes the value, if it and its hint (`hints`) have only JSON's own types.
   `plain_values` establishes that for most such values without decoding the output.
2. Hinted: pydantic writes the value for its hint (`pydantic_codec`).
3. Tagged: the JSON names each type that the hint does not determine (`tags`, `scalars`,
   `registry`).
4. Mixed: pydantic writes the value, with tags for what it would change (`mixed_serializer`).

Paths 2 to 4 decode their output and check it against the value (`compare`), so a value that would
change raises `PayloadError` in the sender. `exact_schemas` recognizes those that cannot.
An envelope (`unset`) then lists unset model fields, and the checks that the value passed, so that
the receiver tolerates their failure (`scope`).

`Codec.decode` uses msgspec if the hint has only JSON's types and the text has no tag. Otherwise it
removes the envelope, decodes the tags, and has pydantic validate the result against the hint.
`Codec.validate` converts external JSON, in which tags are ordinary data (see also `numbers`).

Pydantic and `tags` are imported on first use. Replay compares payloads as text, so neither the
order of the paths nor the text that a path writes may change.
"""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec import hints, numbers, unset, value_inspection
from perdure.shared.payloads.codec.class_fields import DeclaredField
from perdure.shared.payloads.codec.errors import TOO_DEEP, TOO_LARGE, RoundTripError, format_value
from perdure.shared.payloads.codec.numbers import write_json
from perdure.shared.payloads.codec.plain_values import is_plain_value, list_types_by_depth
from perdure.shared.payloads.codec.scope import DecodeScope, Tolerance
from perdure.shared.payloads.codec.value_inspection import ValueInspector, has_tags
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    from perdure.shared.payloads.codec.pydantic_codec import PydanticCodec

_decode_json = msgspec.json.Decoder().decode
_decode_external_json = msgspec.json.Decoder(float_hook=numbers.parse_float_literal).decode


class Codec:
    """Encodes and decodes the values of one type hint."""

    def __init__(self, hint: Any) -> None:
        self.hint = hints.normalize_hint(hint)
        self._decode_plain = hints.create_plain_decoder(self.hint)
        self.is_plain = self._decode_plain is not None
        self._types_by_depth = list_types_by_depth(self.hint) if self.is_plain else []

    @cached_property
    def _pydantic_codec(self) -> PydanticCodec:
        from perdure.shared.payloads.codec.pydantic_codec import PydanticCodec

        return PydanticCodec(self.hint)

    def encode(
        self, value: Any, label: str = "the value", tolerance: Tolerance | None = None
    ) -> str:
        is_scalar = type(value) is self.hint and self.hint in hints.EXACT_SCALAR_TYPES
        if is_scalar or (self.is_plain and is_plain_value(value, self._types_by_depth)):
            try:
                return write_json(value).decode()
            except ValueError:
                pass  # The tagged path handles a huge integer, and reports a lone surrogate.
        elif not self.is_plain and (payload := self._pydantic_codec.encode_exact(value)):
            return payload
        try:
            inspector = ValueInspector(value)
            if inspector.is_plain and self._decode_plain is not None:
                try:
                    text = write_json(value)
                    if self.hint is Any or self._decode_plain(text) == value:
                        return text.decode()
                except ValueError, msgspec.ValidationError:
                    pass  # The other paths report where in the value the error is.
            payload = self._pydantic_codec.encode(value, inspector, tolerance)
            unset_fields = unset.list_unset_fields(value) if inspector.has_models else {}
            return unset.add_envelope(payload, unset_fields, self.check_names)
        except RoundTripError as error:
            raise error.to_payload_error(label) from None

    def decode(
        self,
        payload: str | None,
        label: str = "the value",
        scope: DecodeScope | None = None,
    ) -> Any:
        if payload is None:
            return None
        if self._decode_plain is not None and not has_tags(payload):
            try:
                return self._decode_plain(payload)
            except ValueError, msgspec.MsgspecError, RecursionError:
                pass  # Pydantic gives a more precise error.
        try:
            payload, envelope = unset.split_envelope(payload)
            if envelope.passed or scope is not None:
                scope = scope or DecodeScope(drops_unknown=False)
                scope.passed_checks = envelope.passed
            value = self._pydantic_codec.decode(payload, scope)
            return unset.restore_unset_fields(value, envelope.fields) if envelope.fields else value
        except RoundTripError as error:
            read_json(payload, label)  # Raises a clearer error if the text is not JSON.
            raise error.to_payload_error(label) from None

    @cached_property
    def check_names(self) -> list[str]:
        """The checks that decoding runs: see `scope`."""
        try:
            return [] if self._decode_plain else self._pydantic_codec.validator.check_names
        except RoundTripError:  # The first call that uses an unsupported hint reports it.
            return []

    def list_declared_fields(self) -> list[DeclaredField]:
        """Returns the fields of every class that is reachable from the hint."""
        try:
            return [] if self._decode_plain else self._pydantic_codec.validator.declared_fields
        except Exception:  # The first call that uses an unsupported hint reports it.
            return []

    def validate(
        self, data: Any, label: str = "the value", scope: DecodeScope | None = None
    ) -> Any:
        """Converts external JSON data to the hint's type. Tags in `data` are not interpreted."""
        try:
            ValueInspector(data)
            text = write_json(data)
            if self._decode_plain is not None:
                try:
                    return self._decode_plain(text)
                except msgspec.ValidationError:
                    pass  # Pydantic gives a more precise error.
            return self._pydantic_codec.validate(text, scope)
        except RoundTripError as error:
            raise error.to_payload_error(label) from None
        except (TypeError, ValueError) as error:
            raise PayloadError(f"{label} is not JSON data: {error}") from None


_get_cached_codec = lru_cache(maxsize=4096)(Codec)


def get_codec(hint: Any) -> Codec:
    try:
        return _get_cached_codec(hint)
    except TypeError:  # The hint is unhashable.
        return Codec(hint)


def encode(value: Any, hint: Any = Any, label: str = "the value") -> str:
    return get_codec(hint).encode(value, label)


def decode(payload: str | None, hint: Any = Any, label: str = "the value") -> Any:
    return get_codec(hint).decode(payload, label)


def read_json(text: str | bytes, label: str, *, keep_digits: bool = False) -> Any:
    """Parses `text` without interpreting tags. Raises `PayloadError` if it is not JSON."""
    try:
        return _decode_external_json(text) if keep_digits else _decode_json(text)
    except RecursionError:
        problem = TOO_DEEP
    except (ValueError, msgspec.MsgspecError) as error:
        if isinstance(text, str) and text.startswith("~codec:"):
            problem = "was written through a payload codec; set PERDURE_CODEC to the same one"
        elif isinstance(text, str) and text.startswith("~blob:"):
            problem = "is in blob storage; set PERDURE_BLOB_URL to read it"
        else:
            reason = str(error).removeprefix("JSON is malformed: ")
            problem = f"is not valid JSON: {reason}, in {format_value(text)}"
    raise PayloadError(f"{label} {problem}") from None


def parse_json(text: str | bytes, label: str = "the value") -> Any:
    """Parses external JSON and checks its size and depth. Numbers keep their digits."""
    if len(text) > MAX_MESSAGE_BYTES:
        raise PayloadError(f"{label} {TOO_LARGE}")
    data = read_json(text, label, keep_digits=True)
    try:
        ValueInspector(data)
    except RoundTripError as error:
        raise error.to_payload_error(label) from None
    return data


def to_plain(payload: str | None) -> Any:
    """Returns `payload` as JSON data without tags, for display, or unchanged if it is not JSON."""
    if payload is None:
        return None
    try:
        data = _decode_json(payload)
        return _strip_tags(data) if has_tags(payload) else data
    except ValueError, TypeError, KeyError, msgspec.MsgspecError, RecursionError:
        return payload


def _strip_tags(data: Any) -> Any:
    if type(data) is list:
        return [_strip_tags(item) for item in data]
    if type(data) is not dict:
        return data
    if value_inspection.TYPE_TAG_KEY not in data:
        return {key: _strip_tags(item) for key, item in data.items()}
    if "pairs" not in data:
        return _strip_tags(data["value"])
    pairs = _strip_tags(data["pairs"])
    return {key if type(key) is str else write_json(key).decode(): item for key, item in pairs}
