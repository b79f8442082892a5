"""The hinted and tagged encoding paths, for values and hints that are not plain JSON."""

import dataclasses
from collections import deque
from functools import cached_property, partial
from typing import Any

import msgspec

from perdure.shared.errors import truncate_line
from perdure.shared.payloads.codec import hints, mixed_serializer, numbers, tags, unset
from perdure.shared.payloads.codec.compare import check_round_trip
from perdure.shared.payloads.codec.errors import TOO_DEEP, RoundTripError, format_value
from perdure.shared.payloads.codec.exact_schemas import ExactSchema
from perdure.shared.payloads.codec.object_fields import get_fields
from perdure.shared.payloads.codec.scope import DecodeScope, Tolerance
from perdure.shared.payloads.codec.validators import HintValidator
from perdure.shared.payloads.codec.value_inspection import DICT_TYPES, ValueInspector, has_tags


class PydanticCodec:
    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self._strict = hints.is_plain(hint) or None  # JSON's own types need no conversion.

    @cached_property
    def validator(self) -> HintValidator:
        try:
            return HintValidator(self._hint)
        except Exception as error:
            name, reason = hints.format_hint(self._hint), truncate_line(str(error), 160)
            raise RoundTripError(f"has the hint {name}, which cannot be stored: {reason}") from None

    @cached_property
    def _exact_schema(self) -> ExactSchema:
        return ExactSchema(dict(self.validator.adapter.core_schema))

    def encode_exact(self, value: Any) -> str | None:
        """Returns the whole payload if `exact_schemas` recognizes `value`, and otherwise None."""
        try:
            if (result := self._exact_schema.match_value(value)) is None:
                return None
            payload = self._encode_hinted(value).decode()
            if self._exact_schema.has_constraints or has_tags(payload):
                check_round_trip(value, self.decode(payload))
        except Exception:  # The general path reports it.
            return None
        unset_fields = unset.list_unset_fields(value) if result.has_unset_fields else {}
        return unset.add_envelope(payload, unset_fields)

    def encode(self, value: Any, inspector: ValueInspector, tolerance: Tolerance | None) -> str:
        """Returns the output of the first path that decodes to `value`."""
        if self._hint is Any:
            encoders = [self._encode_tagged]
        elif inspector.has_registered:
            encoders = [self._encode_tagged, self._encode_mixed]
        elif inspector.has_sets:
            # Pydantic writes sets in hash order, but only it runs custom serializers.
            encoders = [self._encode_tagged, self._encode_hinted, self._encode_mixed]
        else:
            encoders = [self._encode_hinted, self._encode_tagged, self._encode_mixed]
        scope = DecodeScope(tolerance, drops_unknown=False) if tolerance else None
        for encoder in encoders:
            try:
                payload = encoder(value).decode()
                check_round_trip(value, self.decode(payload, scope))
                return payload
            except Exception as error:
                if encoder == self._encode_tagged:  # Its errors name the path of the wrong item.
                    tagged_error = error
        raise _convert_error(tagged_error) from None

    def _encode_hinted(self, value: Any) -> bytes:
        serializer = self.validator.adapter.serializer
        text = serializer.to_json(value, by_alias=True, round_trip=True, warnings=False)
        return tags.check_no_tag_key(text)

    def _encode_tagged(self, value: Any) -> bytes:
        return numbers.write_json(tags.encode_value(value, self._hint))

    @cached_property
    def _mixed_serializer(self) -> Any:
        return mixed_serializer.build_serializer(dict(self.validator.adapter.core_schema))

    def _encode_mixed(self, value: Any) -> bytes:
        serializer = self._mixed_serializer
        return bytes(serializer.to_json(value, by_alias=True, round_trip=True, warnings=False))

    def decode(self, payload: str, scope: DecodeScope | None = None) -> Any:
        try:
            if self._hint is Any:
                return tags.decode_value(msgspec.json.decode(payload), scope)
            if not has_tags(payload):
                return self.validate(payload, scope)
            if self._has_decimals:
                data, has_exact_numbers = numbers.read_exact_json(payload)
            else:
                data, has_exact_numbers = msgspec.json.decode(payload), False
            value = self.validator.run(partial(self._validate_tagged, data, scope), scope)
            return _replace_exact_numbers(value) if has_exact_numbers else value
        except Exception as error:
            raise _convert_error(error) from None

    def validate(self, text: str | bytes, scope: DecodeScope | None = None) -> Any:
        """Converts JSON text to the hint's type without interpreting tags."""
        try:
            return self.validator.run(partial(self._validate_json, text), scope)
        except Exception as error:
            raise _convert_error(error) from None

    def _validate_json(self, text: str | bytes, validator: Any, strict: bool | None = None) -> Any:
        value = validator.validate_json(text, strict=self._strict or strict, by_name=True)
        if self._has_decimals:  # Pydantic's JSON parser rounds each number to a float.
            data, has_exact_numbers = numbers.read_exact_json(text)
            if has_exact_numbers:
                return _replace_exact_numbers(_validate_python(data, validator))
        return value

    def _validate_tagged(
        self, data: Any, scope: DecodeScope | None, validator: Any, **_: Any
    ) -> Any:
        """Decodes the tags for each pass, because a validator can modify its input."""
        value = tags.decode_value(data, scope)
        if type(value) is self._hint and dataclasses.is_dataclass(value):
            return value  # Pydantic would return it unchanged.
        return _restore_subclasses(_validate_python(value, validator), value)

    @cached_property
    def _has_decimals(self) -> bool:
        return any(node.get("type") == "decimal" for node, _ in self.validator.nodes)


def _validate_python(data: Any, validator: Any) -> Any:
    return validator.validate_python(data, strict=False, by_name=True)


def _replace_exact_numbers(value: Any) -> Any:
    """Converts to a float each `ExactNumber` that remains in a newly decoded `value`."""
    cls = type(value)
    if cls is numbers.ExactNumber:
        return float(value)
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _replace_exact_numbers(item)
    elif cls in DICT_TYPES:
        return cls({key: _replace_exact_numbers(item) for key, item in value.items()})
    elif cls is deque:
        return deque(map(_replace_exact_numbers, value), value.maxlen)
    elif cls in (list, set, frozenset):
        return cls(map(_replace_exact_numbers, value))
    elif isinstance(value, tuple):
        return tuple.__new__(cls, map(_replace_exact_numbers, value))
    elif fields := get_fields(value):
        extra_fields = _replace_exact_numbers(getattr(value, "__pydantic_extra__", None)) or ()
        for name, item in fields.items():
            if name not in extra_fields:
                object.__setattr__(value, name, _replace_exact_numbers(item))
    return value


def _restore_subclasses(validated: Any, decoded: Any) -> Any:
    """Restores the types that validation replaced with a base class, such as Counter with dict."""
    if validated is decoded:
        return validated
    if dataclasses.is_dataclass(validated) and type(decoded) is dict:
        for name in decoded.keys() & {field.name for field in dataclasses.fields(validated)}:
            restored = _restore_subclasses(getattr(validated, name), decoded[name])
            object.__setattr__(validated, name, restored)
        return validated
    is_frozen_dict = isinstance(decoded, DICT_TYPES) and not isinstance(decoded, dict)
    if is_frozen_dict and type(validated) is dict:
        return type(decoded)(_restore_subclasses(validated, dict(decoded)))
    if not isinstance(decoded, type(validated)):
        return validated
    if isinstance(validated, dict) and len(validated) == len(decoded):
        result = decoded.copy()  # Keeps the type, and the factory of a defaultdict.
        result.clear()
        subclass_keys = {key: key for key in decoded if isinstance(key, str)}
        for key, item in validated.items():
            restored = _restore_subclasses(item, decoded[key]) if key in decoded else item
            result[subclass_keys.get(key, key) if type(key) is str else key] = restored
        return result
    if type(decoded) in (list, tuple) and len(validated) == len(decoded):
        return type(decoded)(map(_restore_subclasses, validated, decoded, strict=True))
    return decoded if type(decoded) is not type(validated) and decoded == validated else validated


def _convert_error(error: Exception) -> RoundTripError:
    if isinstance(error, RoundTripError):
        return error
    if isinstance(error, RecursionError):
        return RoundTripError(TOO_DEEP)
    if not type(error).__module__.startswith("pydantic") or not hasattr(error, "errors"):
        reason = f"{type(error).__name__}: {truncate_line(str(error))}"
        return RoundTripError(f"cannot be converted: {reason}")
    first, *others = error.errors(include_url=False, include_context=False)
    path = tuple(f"[{key}]" if type(key) is int else f".{key}" for key in first["loc"])
    suffix = f" (and {len(others):,} more)" if others else ""
    if first["type"].startswith("missing"):
        return RoundTripError(f"is missing{suffix}", path)
    reason = truncate_line(first["msg"]).removeprefix("Value error, ")
    problem = reason[6:] if reason.startswith("Input should") else f"is not valid: {reason}"
    return RoundTripError(f"{problem}; got {format_value(first['input'])}{suffix}", path)
