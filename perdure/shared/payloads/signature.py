"""Encodes and decodes a function's arguments and result.

The arguments are one JSON array in parameter order, and the receiver supplies the defaults. Those
that can be passed only by keyword are the last item: `{"$py": "keywords", "value": {...}}`.
"""

import annotationlib
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from msgspec import NODEFAULT, Raw
from msgspec.structs import astuple

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec import Codec, get_codec, parse_json, read_json
from perdure.shared.payloads.codec.class_fields import (
    DeclaredField,
    build_field_gaps,
    compute_digest,
    describe_fields,
    iter_tagged_fields,
)
from perdure.shared.payloads.codec.errors import format_value
from perdure.shared.payloads.codec.scope import DecodeScope, Tolerance, tolerate_all
from perdure.shared.payloads.codec.value_inspection import QUOTED_TAG_KEY, has_tags
from perdure.shared.payloads.graph_values import GraphTask, TaskResult
from perdure.shared.protocol.builds import ClassFields, Gap, SignatureManifest

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]

KEYWORDS_PREFIX = f'{{{QUOTED_TAG_KEY}:"keywords","value":'
NOT_PASSED = object()

_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_split_array = msgspec.json.Decoder(list[Raw]).decode
_split_object = msgspec.json.Decoder(dict[str, Raw]).decode


class ParameterCodec(NamedTuple):
    codec: Codec
    label: str


class Signature:
    """Resolves hints on first use, so they may name classes that are defined after the function."""

    def __init__(self, name: str, function: Callable[..., Any], *, method: bool = False) -> None:
        self.name = name
        self._function = function
        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
        self.parameters = list(signature.parameters.values())[int(method) :]
        self._signature = signature.replace(parameters=self.parameters)
        self._positional = [p for p in self.parameters if p.kind < Parameter.VAR_POSITIONAL]
        is_variadic = any(p.kind is Parameter.VAR_POSITIONAL for p in self.parameters)
        self.min_arg_count = sum(p.default is Parameter.empty for p in self._positional)
        self.max_arg_count = sys.maxsize if is_variadic else len(self._positional)
        # Calls without keywords and with these argument counts need no `bind`, which is slow.
        self._valid_arg_counts = range(self.min_arg_count, self.max_arg_count + 1)
        if any(p.kind is p.KEYWORD_ONLY and p.default is p.empty for p in self.parameters):
            self._valid_arg_counts = range(0)

    @staticmethod
    def create_untyped(name: str, returns: Any = Any) -> Signature:
        """Returns a signature that accepts any arguments, for a definition in another process."""
        signature = Signature.__new__(Signature)
        signature.__dict__.update(_UNTYPED.__dict__, name=name)
        signature.result = ParameterCodec(get_codec(returns), f"the result of {name}")
        return signature

    def encode_arguments(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        tolerance: Tolerance | None = None,
    ) -> str:
        if kwargs or len(args) not in self._valid_arg_counts:
            args, kwargs = self._bind_arguments(args, kwargs or {})
        codecs = self._get_positional_codecs(len(args))
        if len(args) == 1 and not kwargs:
            return f"[{codecs[0].codec.encode(args[0], codecs[0].label, tolerance)}]"
        pairs = zip(codecs, args, strict=False)
        items = [codec.encode(arg, label, tolerance) for (codec, label), arg in pairs]
        if kwargs:
            keywords = {}
            for name, arg in kwargs.items():
                codec, label = self._get_keyword_codec(name)
                keywords[name] = Raw(codec.encode(arg, label, tolerance))
            items.append(f"{KEYWORDS_PREFIX}{msgspec.json.encode(keywords).decode()}}}")
        return f"[{','.join(items)}]"

    def decode_arguments(
        self,
        payload: str | None,
        external: bool = False,
        *,
        gaps: list[Gap] | None = None,
        scope: DecodeScope | None = None,
    ) -> Arguments:
        """`external` means that an SWF client wrote `payload`, which may then be any text.

        With `gaps`, each field that its class lacks is dropped and appended to that list, even if
        the class forbids it or the call then raises. A surplus item of a hinted named tuple is
        appended by index but still raises, because the other items may have changed position.
        """
        if payload and not external and self._plain_decoder and not has_tags(payload):
            try:  # One pass, in place of splitting the array and then decoding each item.
                values = astuple(self._plain_decoder.decode(payload))
                return tuple([value for value in values if value is not NOT_PASSED]), {}
            except ValueError, RecursionError:
                pass  # The general path gives a more precise error.
        scope = DecodeScope() if scope is None and gaps is not None else scope
        try:
            if external:
                return self._decode_external_arguments(payload, scope)
            items, keywords = self._split_arguments(payload)
            kwargs = {}
            if keywords or len(items) not in self._valid_arg_counts:
                self._bind_arguments(items, keywords)
                for name, item in keywords.items():
                    codec, label = self._get_keyword_codec(name)
                    kwargs[name] = codec.decode(str(item, "utf-8"), label, scope)
            pairs = zip(self._get_positional_codecs(len(items)), items, strict=False)
            args = [codec.decode(item, label, scope) for (codec, label), item in pairs]
            return tuple(args), kwargs
        finally:
            if gaps is not None and scope and scope.unknown:
                gaps.extend(build_field_gaps(self.name, scope.unknown))

    def describe_misfit(self, payload: str | None) -> Gap:
        """Returns the gap for a payload on which `decode_arguments` raised."""
        with suppress(PayloadError):
            items, keywords = self._split_arguments(payload)
            if len(items) > self.max_arg_count:
                return Gap("parameter", self.name, str(self.max_arg_count))
            if all(p.kind is not p.VAR_KEYWORD for p in self.parameters):
                names = {p.name for p in self.parameters if p.kind in _KEYWORD_KINDS}
                if surplus := keywords.keys() - names:
                    return Gap("parameter", self.name, min(surplus))
        return Gap("arguments", self.name)

    def _split_arguments(self, payload: str | None) -> tuple[list[str], dict[str, Raw]]:
        try:
            items = [str(item, "utf-8") for item in _split_array(payload or "[]")]
        except ValueError, msgspec.MsgspecError, RecursionError:
            label = f"the input of {self.name}"
            data = read_json(payload or "", label)
            raise PayloadError(f"{label} should be an array; got {format_value(data)}") from None
        if not items or not items[-1].startswith(KEYWORDS_PREFIX):
            return items, {}
        try:
            return items[:-1], _split_object(items[-1][len(KEYWORDS_PREFIX) : -1])
        except msgspec.MsgspecError:
            label = f"the keyword arguments of {self.name}"
            raise PayloadError(f"{label} should be one JSON object") from None

    def encode_json_arguments(self, values: Sequence[Any]) -> str:
        """Validates JSON values from the command line or HTTP, and returns them as a payload."""
        return self.encode_arguments(*self._validate_arguments(values, {}))

    def encode_result(self, value: Any, tolerance: Tolerance | None = None) -> str:
        # The next task in a graph decodes the result without its hint, so it needs tags.
        is_graph_result = self._takes_graph_task or type(value) is TaskResult
        codec = get_codec(Any) if is_graph_result else self.result.codec
        return codec.encode(value, self.result.label, tolerance)

    def decode_result(
        self,
        payload: str | None,
        *,
        gaps: list[Gap] | None = None,
        scope: DecodeScope | None = None,
    ) -> Any:
        """Uses `gaps` as `decode_arguments` does."""
        codec, label = self.result
        scope = DecodeScope() if scope is None and gaps is not None else scope
        try:
            return codec.decode(payload, label, scope)
        finally:
            if gaps is not None and scope and scope.unknown:
                gaps.extend(build_field_gaps(self.name, scope.unknown))

    def decode_recorded_result(self, payload: str | None) -> Any:
        """For a client. The result was valid when it was recorded, and may have removed fields."""
        scope = DecodeScope(tolerate_all)
        scope.allows_unregistered = self._function is _UNTYPED._function  # a call by name
        return self.decode_result(payload, scope=scope)

    @cached_property
    def has_plain_arguments(self) -> bool:
        return all(codec.is_plain for codec in self.list_argument_codecs())

    @cached_property
    def has_argument_checks(self) -> bool:
        return any(codec.check_names for codec in self.list_argument_codecs())

    @cached_property
    def _plain_decoder(self) -> msgspec.json.Decoder[msgspec.Struct] | None:
        """Decodes a call that has only positional arguments, if every parameter's hint is plain."""
        with suppress(PayloadError):  # The general path reports an unresolved hint.
            if self._positional and self._valid_arg_counts and self.has_plain_arguments:
                defaults = [NODEFAULT] * self.min_arg_count + [NOT_PASSED] * len(self._positional)
                fields = [
                    (f"argument_{index}", codec.hint, defaults[index])
                    for index, (codec, _) in enumerate(self._positional_codecs)
                ]
                options: dict[str, Any] = {"array_like": True, "forbid_unknown_fields": True}
                return msgspec.json.Decoder(msgspec.defstruct("Arguments", fields, **options))
        return None

    def list_argument_codecs(self) -> list[Codec]:
        return [codec for codec, _ in self._codecs_by_name.values()]

    def build_manifest(self) -> SignatureManifest:
        """Omits what depends on a hint that cannot be resolved."""
        fields: list[DeclaredField] = []
        schema = None
        with suppress(PayloadError):
            for codec in self.list_argument_codecs():
                fields += codec.list_declared_fields()
            schema = msgspec.json.encode(self.build_arguments_schema()).decode()
        with suppress(PayloadError):
            fields += self.result.codec.list_declared_fields()
        keys = [str(index) for index in range(len(self._positional))]
        keys += [p.name for p in self.parameters if p.kind in _KEYWORD_KINDS]
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self.parameters):
            keys.append("*")
        return SignatureManifest(
            self.digest, tuple(keys), describe_fields(fields), schema, self.result_schema
        )

    @cached_property
    def digest(self) -> str:
        """Equal for two signatures with the same parameters and the same JSON Schema for each."""
        from perdure.shared.payloads.schema_generation import build_schema, strip_annotations

        schema = None
        with suppress(PayloadError):
            hints = {name: codec.hint for name, (codec, _) in self._codecs_by_name.items()}
            schema = strip_annotations(build_schema(hints, 0, None))
        parameters = [(p.name, p.kind.name, p.default is p.empty) for p in self.parameters]
        return compute_digest([parameters, schema])

    def build_arguments_schema(self) -> dict[str, Any]:
        """Returns a JSON Schema for the array of arguments."""
        from perdure.shared.payloads.schema_generation import build_schema

        hints = {p.name: self._codecs_by_name[p.name].codec.hint for p in self._positional}
        variadic = self._find_variadic_codec(Parameter.VAR_POSITIONAL)
        return build_schema(hints, self.min_arg_count, variadic.hint if variadic else None)

    @cached_property
    def result_schema(self) -> str | None:
        """The JSON Schema text for an array of only the result, or None if any result is valid."""
        from perdure.shared.payloads.schema_generation import CHECKS_KEYWORD, build_schema

        try:
            hint = Any if self._takes_graph_task else self.result.codec.hint
        except PayloadError:  # Decoding the result reports the unresolved hint.
            return None
        if hint is Any:
            return None
        schema = build_schema({"result": hint}, 1, None)
        if self.result.codec.check_names:
            schema[CHECKS_KEYWORD] = self.result.codec.check_names
        return msgspec.json.encode(schema).decode()

    def resolve_hints(self) -> None:
        """Resolves every hint now, and raises `PayloadError` if one has an undefined name."""
        _ = self._codecs_by_name, self.result

    def _decode_external_arguments(self, text: str | None, scope: DecodeScope | None) -> Arguments:
        try:
            return self._validate_arguments(*_parse_external_arguments(text), scope)
        except PayloadError as error:
            try:  # A `str` parameter receives the text unchanged, even if it is valid JSON.
                return self._validate_arguments([text or ""], {})
            except PayloadError:
                raise error from None

    def _validate_arguments(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        scope: DecodeScope | None = None,
    ) -> Arguments:
        args, kwargs = self._bind_arguments(args, kwargs)
        pairs = zip(self._get_positional_codecs(len(args)), args, strict=False)
        args = tuple(codec.validate(arg, label, scope) for (codec, label), arg in pairs)
        for name, arg in kwargs.items():
            codec, label = self._get_keyword_codec(name)
            kwargs[name] = codec.validate(arg, label, scope)
        return args, kwargs

    def _bind_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(str(p.replace(annotation=p.empty)) for p in self.parameters)
            raise PayloadError(f"wrong arguments for {self.name}({names}): {error}") from None
        return bound.args, bound.kwargs

    def _get_positional_codecs(self, count: int) -> list[ParameterCodec]:
        codecs = self._positional_codecs
        if count > len(codecs) and (codec := self._find_variadic_codec(Parameter.VAR_POSITIONAL)):
            numbers = range(len(codecs) + 1, count + 1)
            return codecs + [ParameterCodec(codec, f"argument {n} of {self.name}") for n in numbers]
        return codecs

    def _get_keyword_codec(self, name: str) -> ParameterCodec:
        parameter = self._signature.parameters.get(name)
        if parameter and parameter.kind in _KEYWORD_KINDS:
            return self._codecs_by_name[name]
        codec = self._find_variadic_codec(Parameter.VAR_KEYWORD)
        assert codec is not None  # Binding rejects an unknown keyword otherwise.
        return ParameterCodec(codec, f"argument {name} of {self.name}")

    def _find_variadic_codec(self, parameter_kind: object) -> Codec | None:
        names = [p.name for p in self.parameters if p.kind is parameter_kind]
        return self._codecs_by_name[names[0]].codec if names else None

    @cached_property
    def _takes_graph_task(self) -> bool:
        return any(codec.hint is GraphTask for codec, _ in self._positional_codecs)

    @cached_property
    def _positional_codecs(self) -> list[ParameterCodec]:
        return [self._codecs_by_name[parameter.name] for parameter in self._positional]

    @cached_property
    def _codecs_by_name(self) -> dict[str, ParameterCodec]:
        return {
            p.name: self._create_codec(p.annotation, f"argument {p.name} of {self.name}")
            for p in self.parameters
        }

    @cached_property
    def result(self) -> ParameterCodec:
        return self._create_codec(self._signature.return_annotation, f"the result of {self.name}")

    def _create_codec(self, annotation: Any, label: str) -> ParameterCodec:
        if annotation is Parameter.empty:
            return ParameterCodec(get_codec(Any), label)
        function: Any = self._function
        while isinstance(function, partial):
            function = function.func
        function = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
        try:
            hint = typing.get_type_hints(
                SimpleNamespace(__annotations__={"value": annotation}),
                getattr(function, "__globals__", {}),
                {p.__name__: p for p in getattr(function, "__type_params__", ())},
                include_extras=True,
            )["value"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise PayloadError(
                f"the hint for {label} cannot be resolved: {error}; "
                "hints are read at run time, so import it outside `if TYPE_CHECKING`"
            ) from None
        return ParameterCodec(get_codec(hint), label)


# Untyped signatures copy this one, because `inspect.signature` is slow.
_UNTYPED = Signature("", lambda *args, **kwargs: None)


def describe_classes(classes: Iterable[type]) -> ClassFields:
    """Describes those of `classes` that a payload can have as tagged objects."""
    return describe_fields(field for cls in classes for field in iter_tagged_fields(cls))


def _parse_external_arguments(text: str | None) -> tuple[list[Any], dict[str, Any]]:
    try:
        data = parse_json(text or "[]")
    except PayloadError:
        return [text], {}
    match data:
        case list(args):
            return args, {}
        case {"args": list(args), "kwargs": dict(kwargs)}:  # the format that simpleflow sends
            return args, kwargs
    return [data], {}
