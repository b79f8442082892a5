"""JSON that names the types that its hint does not determine: `{"$py": "tuple", "value": [1, 2]}`.

A tag names a user's class only if the hint does not. Decoding looks for that class in the modules
that are already loaded. It imports nothing and does not call `__init__`.
"""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from math import isfinite
from typing import Any, is_typeddict
from weakref import WeakValueDictionary

import msgspec

from perdure.shared.payloads.codec import columns, hints, object_fields, scalars, unset
from perdure.shared.payloads.codec.class_fields import UnknownField, iter_tagged_fields
from perdure.shared.payloads.codec.compare import check_round_trip
from perdure.shared.payloads.codec.errors import RoundTripError, ValuePath, format_value
from perdure.shared.payloads.codec.numbers import ExactNumber, write_json
from perdure.shared.payloads.codec.object_fields import get_generic_origin, is_model
from perdure.shared.payloads.codec.registry import TYPES_BY_CLASS, TYPES_BY_NAME
from perdure.shared.payloads.codec.scope import DecodeScope, tolerate_all
from perdure.shared.payloads.codec.value_inspection import DICT_TYPES, TYPE_TAG_KEY, ValueInspector
from perdure.shared.payloads.qualified_names import find_loaded_module, get_stored_module_name

MAX_DECIMAL_INT_BITS = 14_000  # Python converts at most 4,300 digits to a string.

COLLECTIONS: dict[str, type] = {cls.__name__: cls for cls in (tuple, set, frozenset, deque)}
_MAPPING_TYPES: tuple[type, ...] = (*DICT_TYPES, OrderedDict, Counter, defaultdict)
MAPPINGS = {cls.__name__: cls for cls in _MAPPING_TYPES}
DEFAULT_FACTORIES = {cls.__name__: cls for cls in (list, set, dict, int, float, str, bool)}
_JSON_CONTAINERS = frozenset({list, dict})

# Finds classes that are not reachable from a module's globals, such as those local to a function.
_encoded_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


def encode_value(value: Any, hint: Any, path: ValuePath = ()) -> Any:
    """Returns `value` as JSON data, with a tag wherever `hint` does not determine the type."""
    cls = type(value)
    if cls is str:
        return _check_unicode(value, path)
    if cls is bool or value is None or cls is ExactNumber or (cls is float and isfinite(value)):
        return value
    if cls is int and value.bit_length() < MAX_DECIMAL_INT_BITS:
        return value
    is_long = cls in _JSON_CONTAINERS and len(value) >= columns.MIN_LENGTH
    if is_long and ValueInspector(value).is_plain:
        with suppress(ValueError):  # The code below handles a lone surrogate or a huge integer.
            return msgspec.Raw(write_json(value))
    if registered := TYPES_BY_CLASS.get(cls):
        try:
            data = registered.encode(value)
        except Exception as error:
            problem = f"could not be encoded as {registered.name!r}: {error!r:.200}"
            raise RoundTripError(problem, path) from None
        data = encode_value(data, Any, path)
        return {TYPE_TAG_KEY: "registered", "name": registered.name, "value": data}
    members = hints.list_union_members(hint)
    hinted_classes = [hints.get_class(member) for member in members]
    is_implied = hinted_classes == [cls]  # The hint allows no other type.
    hint = members[0] if len(members) == 1 else Any
    if cls in scalars.CODECS_BY_TYPE:
        return _encode_scalar(value, is_implied, path)
    if isinstance(value, Enum):
        data = encode_value(value.value, Any, path)
        return data if is_implied else _tag_with_class("enum", cls, data)
    if cls is list or cls in COLLECTIONS.values():
        return _encode_collection(value, hint, is_implied, path)
    if cls in _MAPPING_TYPES:
        return _encode_mapping(value, hint, path)
    if (fields := object_fields.get_fields(value)) is not None:
        return _encode_object(value, fields, hinted_classes, path)
    if hasattr(value, "get_secret_value"):
        problem = "would lose its secret; pass a str, and encrypt payloads with a codec"
        raise RoundTripError(f"is a {cls.__name__}, which {problem}", path)
    has_own_schema = Any not in members and hasattr(cls, "__get_pydantic_core_schema__")
    if isinstance(value, str) and not has_own_schema:
        return _tag_with_class("str", cls, _check_unicode(str.__str__(value), path))
    if Any not in members:
        with suppress(Exception):  # Pydantic may support the type, as it does its URL types.
            text = hints.create_type_adapter(cls).dump_json(value)
            return msgspec.json.decode(check_no_tag_key(text))
    problem = (
        "cannot be stored; use a dataclass, a pydantic model or plain values, or register_type"
    )
    raise RoundTripError.for_value(value, problem, path)


def check_no_tag_key(text: bytes) -> bytes:
    """Rejects pydantic's output if it has a "$py" key, which decoding would treat as a tag."""
    if f'"{TYPE_TAG_KEY}":'.encode() in text:
        raise RoundTripError(f"has the key {TYPE_TAG_KEY!r} where it cannot be stored")
    return text


def _check_unicode(text: str, path: ValuePath) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"has a lone surrogate at character {error.start:,}"
        raise RoundTripError(f"is {format_value(text)}, which {problem}", path) from None
    return text


def _encode_scalar(value: Any, is_implied: bool, path: ValuePath) -> Any:
    cls = type(value)
    try:
        fields = scalars.CODECS_BY_TYPE[cls].encode(value)
    except ValueError as error:
        problem = f"is {format_value(value)}, which cannot be stored: {error}"
        raise RoundTripError(problem, path) from None
    if type(fields["value"]) is str:
        _check_unicode(fields["value"], path)
    if is_implied and len(fields) == 1 and cls in scalars.PARSED_BY_PYDANTIC:
        return fields["value"]
    return {TYPE_TAG_KEY: cls.__name__, **fields}


def _encode_collection(value: Any, hint: Any, is_implied: bool, path: ValuePath) -> Any:
    is_set = isinstance(value, set | frozenset)
    # Decoding hashes the items of a tagged set before it applies the hint, so they need tags.
    item_hints = hints.iter_item_hints(Any if is_set and not is_implied else hint)
    items = [
        encode_value(item, item_hint, (*path, f"[{index}]"))
        for index, (item, item_hint) in enumerate(zip(value, item_hints, strict=False))
    ]
    if is_set:
        items.sort(key=_get_sort_key)
    if getattr(value, "maxlen", None) is not None:
        return {TYPE_TAG_KEY: "deque", "value": items, "maxlen": value.maxlen}
    if is_implied or type(value) is list:
        return items
    return {TYPE_TAG_KEY: type(value).__name__, "value": items}


def _get_sort_key(data: Any) -> tuple[int, Any]:
    return (0, data) if type(data) in (int, float) else (1, msgspec.json.encode(data))


def _encode_mapping(value: Any, hint: Any, path: ValuePath) -> Any:
    value_hint = hints.get_value_hint(hint)
    field_hints = hints.get_field_hints(hint) if is_typeddict(hint) else {}
    pairs = []
    for key, item in value.items():
        item_path = (*path, f"[{key!r}]" if type(key) is str else f"[{format_value(key)}]")
        data = encode_value(item, field_hints.get(key, value_hint), item_path)
        # Decoding hashes the keys before it applies the hint, so they need tags.
        pairs.append((encode_value(key, Any, item_path), data))
    cls = type(value)
    if cls is dict and TYPE_TAG_KEY not in value and all(type(key) is str for key, _ in pairs):
        return dict(pairs)
    tagged = {TYPE_TAG_KEY: cls.__name__, "pairs": pairs}
    if (factory := getattr(value, "default_factory", None)) is not None:
        if factory not in DEFAULT_FACTORIES.values():
            problem = f"is a defaultdict of {format_value(factory)}; pass dict(value)"
            raise RoundTripError(problem, path)
        tagged["factory"] = factory.__name__
    return tagged


def _encode_object(
    value: Any, fields: dict[str, Any], hinted_classes: list[Any], path: ValuePath
) -> Any:
    """Encodes a model, a dataclass or a named tuple."""
    cls: Any = type(value)
    if get_generic_origin(cls) in map(get_generic_origin, hinted_classes):
        data = _encode_fields(fields, hints.get_field_hints(cls), path)
        if getattr(cls, "__pydantic_root_model__", False):
            return data["root"]
        return list(data.values()) if isinstance(value, tuple) else data
    for base in () if Any in hinted_classes else cls.__mro__:
        if base in hinted_classes and object_fields.get_field_names(base) is not None:
            change = f"come back as its base class {base.__name__}; name {cls.__name__} in the hint"
            raise RoundTripError.for_value(value, f"would {change}", path)
    if dataclasses.is_dataclass(cls):  # Decoding will not call its `__post_init__`.
        fields |= object_fields.get_instance_attributes(value)
    try:
        return _tag_with_class("object", cls, _encode_fields(fields, {}, path))
    except RoundTripError:
        if is_model(cls):  # The model's own hints may support a type that the tags do not.
            with suppress(Exception):
                text = value.model_dump_json(by_alias=True, round_trip=True, warnings=False)
                check_round_trip(value, _validate_model(cls, msgspec.json.decode(text), None))
                return _tag_with_class("model", cls, msgspec.json.decode(text))
        raise


def _encode_fields(fields: dict[str, Any], field_hints: dict[str, Any], path: ValuePath) -> Any:
    return {
        name: encode_value(item, field_hints.get(name, Any), (*path, f".{name}"))
        for name, item in fields.items()
    }


def _tag_with_class(tag: str, cls: type, data: Any) -> dict[str, Any]:
    class_name = f"{get_stored_module_name(cls.__module__)}:{cls.__qualname__}"
    _encoded_classes[class_name] = cls
    return {TYPE_TAG_KEY: tag, "class": class_name, "value": data}


def _find_loaded_class(class_name: str) -> Any:
    if (cls := _encoded_classes.get(class_name)) is not None:
        return cls
    module_name, _, qualified_name = class_name.partition(":")
    target: Any = find_loaded_module(module_name)
    for name in qualified_name.split("."):
        # getattr() would call a module's `__getattr__`, which may import.
        target = getattr(target, "__dict__", {}).get(name)
    return target if isinstance(target, type) else None


def decode_value(data: Any, scope: DecodeScope | None = None) -> Any:
    """Replaces each tagged object in `data` with its value. The caller applies the hint."""
    if type(data) is list:
        return [
            decode_value(item, scope) if type(item) in _JSON_CONTAINERS else item for item in data
        ]
    if type(data) is not dict:
        return data
    if TYPE_TAG_KEY not in data:
        return {
            key: decode_value(item, scope) if type(item) in _JSON_CONTAINERS else item
            for key, item in data.items()
        }
    tag = data[TYPE_TAG_KEY]
    if scalar_codec := scalars.CODECS_BY_TAG.get(tag):
        return scalar_codec.decode(data)
    if tag in MAPPINGS:
        entries = {
            decode_value(key, scope): decode_value(item, scope) for key, item in data["pairs"]
        }
        if tag == "defaultdict":
            return defaultdict(DEFAULT_FACTORIES.get(data.get("factory", "")), entries)
        return MAPPINGS[tag](entries)
    if tag == "deque":
        return deque(decode_value(data["value"], scope), data.get("maxlen"))
    if tag in COLLECTIONS:
        return COLLECTIONS[tag](decode_value(data["value"], scope))
    if tag == "unset":
        return unset.restore_unset_fields(decode_value(data["value"], scope), data["fields"])
    if tag == "model":
        model = _find_loaded_class(data["class"])
        if model is None or not is_model(model):
            return data["value"]
        _check_no_side_effects(model, runs_validation=True)
        return _validate_model(model, data["value"], scope)
    if tag == "registered":
        if (registered := TYPES_BY_NAME.get(data["name"])) is None:
            if scope is not None and scope.allows_unregistered:
                return decode_value(data["value"], scope)
            problem = "which this process has not passed to perdure.register_type"
            raise RoundTripError(f"has the type {format_value(data['name'])}, {problem}")
        return registered.decode(decode_value(data["value"], scope))
    if tag == "str":
        cls = _find_loaded_class(data["class"])
        if cls is None or not issubclass(cls, str):
            return data["value"]
        _check_no_side_effects(cls)
        return str.__new__(cls, data["value"])
    if tag in ("enum", "object"):
        cls = _find_loaded_class(data["class"])
        return _create_instance(cls, decode_value(data["value"], scope), scope)
    raise RoundTripError(f"has the unknown tag {format_value(tag)}")


def _validate_model(model: type, data: Any, scope: DecodeScope | None) -> Any:
    """An instance passed its checks when it was built, so no tagged object must pass them again."""
    from perdure.shared.payloads.codec import get_codec

    model_scope = DecodeScope(tolerate_all, scope is not None and scope.drops_unknown)
    if scope is not None:
        model_scope.unknown, model_scope.defaulted_keys = scope.unknown, scope.defaulted_keys
    return get_codec(model).validate(data, model.__name__, model_scope)


def _create_instance(cls: Any, data: Any, scope: DecodeScope | None) -> Any:
    if cls is None:
        return data  # The class is not loaded, but the receiver's hint may still convert the data.
    if issubclass(cls, Enum):
        return cls(data)
    _check_no_side_effects(cls)
    if scope is not None and scope.drops_unknown:
        data = _report_fields(cls, data, scope)
    if is_model(cls):
        return cls.model_construct(**data)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        data = getattr(cls, "_field_defaults", {}) | data
        return tuple.__new__(cls, [data[name] for name in cls._fields])
    if not hasattr(cls, "__dataclass_fields__"):
        expected = "a dataclass, a pydantic model, a named tuple or an enum"
        raise RoundTripError(f"names the class {cls.__qualname__}, which is not {expected}")
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in data:
            continue  # Otherwise the field was added after encoding.
        if field.default_factory is not dataclasses.MISSING:
            data[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            data[field.name] = field.default
    for name, item in data.items():
        is_field = name in cls.__dataclass_fields__
        if not is_field and (name.startswith("__") or hasattr(getattr(cls, name, 0), "__set__")):
            continue  # Setting a special attribute or a descriptor could run code.
        object.__setattr__(instance, name, item)
    return instance


def _report_fields(cls: Any, data: dict[str, Any], scope: DecodeScope) -> dict[str, Any]:
    """Returns the items of `data` that an instance of `cls` can hold."""
    keys, varying_keys = _get_field_keys(cls)
    if varying_keys:
        scope.defaulted_keys.update(varying_keys.difference(data))
    if keys is None or keys.issuperset(data):
        return data
    scope.unknown.extend(UnknownField(cls, key, data[key]) for key in data if key not in keys)
    # An instance of a dataclass keeps them, since `__post_init__` may have set them.
    return data if cls.__dictoffset__ else {key: data[key] for key in data if key in keys}


@lru_cache(maxsize=1024)
def _get_field_keys(cls: Any) -> tuple[frozenset[str] | None, frozenset[str]]:
    """Returns the accepted keys, or None for any, and the fields whose default is not constant."""
    fields = list(iter_tagged_fields(cls))
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    keys = frozenset(key for field in fields for key in field.keys)
    varying_keys = frozenset(field.keys[0] for field in fields if field.has_varying_default)
    return None if config.get("extra") == "allow" else keys, varying_keys


@lru_cache(maxsize=1024)
def _check_no_side_effects(cls: Any, runs_validation: bool = False) -> None:
    """Stored data selects `cls`, so creating an instance must not run arbitrary code."""
    runs_code = runs_validation and (
        cls.__pydantic_custom_init__ or "import_string" in repr(cls.__pydantic_core_schema__)
    )
    if runs_code or hasattr(cls, "__del__"):
        feature = "a custom __init__ or an ImportString" if runs_code else "__del__"
        problem = f"has {feature}, so a tag cannot create it"
        raise RoundTripError(f"names the class {cls.__qualname__}, which {problem}")
