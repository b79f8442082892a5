"""Names classes, fields and values in a form that two builds of an app can compare."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from perdure.shared.payloads.codec.object_fields import get_generic_origin
from perdure.shared.payloads.codec.value_inspection import ValueInspector
from perdure.shared.payloads.qualified_names import get_stored_module_name
from perdure.shared.protocol.builds import ClassFields, Gap

CONSTANT_FACTORIES = (list, dict, set, tuple, frozenset)


class UnknownField(NamedTuple):
    """An item of a payload for which the receiving class has no field."""

    cls: type
    key: str
    value: Any
    is_forbidden: bool = False


class DeclaredField(NamedTuple):
    cls: type
    keys: Sequence[str]  # under which a payload can have the field: its name and its aliases
    default: Any = dataclasses.MISSING
    default_factory: Any = None

    @property
    def has_varying_default(self) -> bool:
        return self.default_factory not in (None, dataclasses.MISSING, *CONSTANT_FACTORIES)


def get_class_name(cls: type) -> str:
    """Omits the module's package, which is unknown if the module runs as a script."""
    cls = get_generic_origin(cls)
    return f"{get_stored_module_name(cls.__module__).rpartition('.')[2]}.{cls.__qualname__}"


def compute_digest(data: Any) -> str:
    return hashlib.blake2b(msgspec.json.encode(data, order="sorted"), digest_size=8).hexdigest()


def compute_value_digest(value: Any) -> str:
    """Returns one digest for a value and for its JSON form, or "" if it has no JSON form."""
    try:
        inspector = ValueInspector(value)
        if inspector.has_sets:  # Only the codec writes a set in a deterministic order.
            from perdure.shared.payloads.codec import encode, to_plain

            value = to_plain(encode(value))
        elif not inspector.is_plain:
            from pydantic_core import to_jsonable_python

            value = to_jsonable_python(value, round_trip=True, inf_nan_mode="strings")
        return compute_digest(_decode_normalized(msgspec.json.encode(value)))
    except Exception:
        return ""


def _parse_number(text: str) -> float:
    """A `float` field with the default 0 is written as 0.0."""
    return int(number) if (number := float(text)).is_integer() else number


_decode_normalized = msgspec.json.Decoder(float_hook=_parse_number).decode


def build_field_gaps(subject: str, unknown: Iterable[UnknownField]) -> list[Gap]:
    """Returns one gap for each class and key."""
    groups: dict[tuple[type, str], list[UnknownField]] = {}
    for field in unknown:
        groups.setdefault((get_generic_origin(field.cls), field.key), []).append(field)
    gaps = []
    for (cls, key), fields in groups.items():
        digest, *other_digests = {compute_value_digest(field.value) for field in fields}
        is_forbidden = any(field.is_forbidden for field in fields)
        digest = "" if other_digests else digest
        gaps.append(Gap("field", subject, key, get_class_name(cls), digest, is_forbidden))
    return gaps


def describe_fields(fields: Iterable[DeclaredField]) -> ClassFields:
    classes: ClassFields = {}
    for cls, keys, default, factory in fields:
        if factory in CONSTANT_FACTORIES:
            default = factory()
        digest = "" if default is dataclasses.MISSING else compute_value_digest(default)
        digests = classes.setdefault(get_class_name(cls), {})
        for key in keys:  # Two classes can have one name, and different defaults.
            digests[key] = digest if digests.get(key, digest) == digest else ""
    return classes


def iter_tagged_fields(cls: Any) -> Iterator[DeclaredField]:
    """Yields nothing unless `cls` is a model, a dataclass or a named tuple."""
    if (model_fields := getattr(cls, "__pydantic_fields__", None)) is not None:
        for name, info in model_fields.items():
            has_constant = not info.is_required() and info.default_factory is None
            default = info.default if has_constant else dataclasses.MISSING
            keys = name, info.serialization_alias or name
            yield DeclaredField(cls, keys, default, info.default_factory)
    elif dataclasses.is_dataclass(cls) and isinstance(cls, type):
        for field in dataclasses.fields(cls):
            yield DeclaredField(cls, [field.name], field.default, field.default_factory)
    elif issubclass(cls, tuple) and (defaults := getattr(cls, "_field_defaults", None)) is not None:
        for name in getattr(cls, "_fields", ()):
            yield DeclaredField(cls, [name], defaults.get(name, dataclasses.MISSING))
