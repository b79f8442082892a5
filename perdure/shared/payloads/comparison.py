"""Compares and merges payloads that different versions of an app's classes wrote."""

import hmac
from collections.abc import Callable
from typing import Any

import msgspec

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec import unset
from perdure.shared.payloads.codec.class_fields import build_field_gaps
from perdure.shared.payloads.codec.numbers import read_exact_json, write_json
from perdure.shared.payloads.codec.scope import DecodeScope, Tolerance, tolerate_all
from perdure.shared.payloads.codec.value_inspection import TYPE_TAG_KEY
from perdure.shared.payloads.signature import KEYWORDS_PREFIX, Signature


def has_same_arguments(signature: Signature, recorded: str, current: str) -> bool:
    """Allows a removed field, and an added one that has its default or a default factory."""
    try:
        old = signature.decode_arguments(recorded, scope=(scope := DecodeScope(tolerate_all)))
        if scope.defaulted_keys:
            recorded = copy_missing_keys(recorded, current, scope.defaulted_keys)
            old = signature.decode_arguments(recorded, scope=DecodeScope(tolerate_all))
        new = signature.decode_arguments(current, scope=DecodeScope(tolerate_all))
    except PayloadError:
        return True  # the callee's parameters have changed, so the values are not comparable
    return old == new or signature.encode_arguments(*old, tolerate_all) == current


def reencode_arguments(signature: Signature, payload: str | None) -> str:
    """Returns a recorded payload as the current classes would write it."""
    args, kwargs = signature.decode_arguments(payload, scope=DecodeScope(tolerate_all))
    return signature.encode_arguments(args, kwargs, tolerate_all)


def complete_payload(
    payload: str | None,
    scope: DecodeScope,
    encode: Callable[[Tolerance], str],
    decode: Callable[..., Any],
) -> str | None:
    """Returns the encoded value with the fields that decoding dropped, or None if it cannot.

    `encode` encodes the value that `decode` returned for `payload` and `scope`.
    """
    try:
        filled = encode(lambda check, _: check in scope.failed_checks)
        if scope.unknown and payload:
            filled = copy_missing_keys(filled, payload, {field.key for field in scope.unknown})
            decode(filled, scope=(kept := DecodeScope(tolerate_all)))
            if {*build_field_gaps("", kept.unknown)} != {*build_field_gaps("", scope.unknown)}:
                return None
    except PayloadError:
        return None
    return filled


def copy_missing_keys(target: str, source: str, keys: set[str]) -> str:
    """Adds to each object of `target` those of `keys` that `source` has at the same path."""
    data = read_exact_json(target)[0]
    _copy_keys(data, read_exact_json(source)[0], keys)
    return write_json(data).decode()


def _copy_keys(target: Any, source: Any, keys: set[str]) -> None:
    target, source = _unwrap_value(target), _unwrap_value(source)
    if type(target) is list and type(source) is list:
        for target_item, source_item in zip(target, source, strict=False):
            _copy_keys(target_item, source_item, keys)
    elif type(target) is dict and type(source) is dict:
        for key, item in source.items():
            if key in target:
                _copy_keys(target[key], item, keys)
            elif key in keys:
                target[key] = item


def _unwrap_value(data: Any) -> Any:
    while type(data) is dict and TYPE_TAG_KEY in data and "value" in data:
        data = data["value"]
    return data


def compute_input_digest(key: str, input: str | None) -> str:
    """Lets a coordinator compare encrypted inputs. Without `key`, it could guess a short one."""
    text = remove_passed_checks(input or "")
    return hmac.digest(key.encode(), text.encode(), "sha256")[:16].hex()


def remove_passed_checks(payload: str) -> str:
    """Returns a payload of arguments as it would be without checks, which a deploy can change."""
    if unset.QUOTED_PASSED_KEY not in payload:
        return payload
    try:
        items = msgspec.json.decode(payload, type=list[msgspec.Raw])
        return f"[{','.join(map(_remove_from_item, items))}]"
    except msgspec.MsgspecError:  # An SWF client wrote it.
        return payload


def _remove_from_item(item: msgspec.Raw) -> str:
    text = str(item, "utf-8")
    if not text.startswith(KEYWORDS_PREFIX):
        text, envelope = unset.split_envelope(text)
        return unset.add_envelope(text, envelope.fields)
    keywords = msgspec.json.decode(text[len(KEYWORDS_PREFIX) : -1], type=dict[str, msgspec.Raw])
    keywords = {name: msgspec.Raw(_remove_from_item(value)) for name, value in keywords.items()}
    return f"{KEYWORDS_PREFIX}{msgspec.json.encode(keywords).decode()}}}"
