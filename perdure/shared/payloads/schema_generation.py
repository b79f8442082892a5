"""Generates the JSON Schema that deciders and workers publish for their type hints."""

from typing import Any

import msgspec

from perdure.shared.payloads.codec import hints

type Schema = dict[str, Any]

CHECKS_KEYWORD = "x-checks"  # names the validators that the schema cannot express


def build_schema(parameter_hints: dict[str, Any], min_count: int, variadic_hint: Any) -> Schema:
    """Returns a schema for an array of arguments. `variadic_hint` is None without `*args`."""
    all_hints = [*parameter_hints.values(), *([] if variadic_hint is None else [variadic_hint])]
    definitions: Schema = {}
    if all(map(hints.create_plain_decoder, all_hints)):
        items = [msgspec.json.schema(hint) for hint in all_hints]
    else:
        items, definitions = _generate_pydantic_schemas(all_hints)
    titled = [{**item, "title": name} for name, item in zip(parameter_hints, items, strict=False)]
    remainder = {"maxItems": len(items)} if variadic_hint is None else {"items": items[-1]}
    return {"type": "array", "prefixItems": titled, "minItems": min_count} | definitions | remainder


def strip_annotations(schema: Any, is_name_map: bool = False) -> Any:
    """Removes the keywords that do not affect validation. A name map's keys are not keywords."""
    if isinstance(schema, list):
        return [strip_annotations(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: strip_annotations(item, not is_name_map and key in ("properties", "$defs"))
        for key, item in schema.items()
        if is_name_map or key not in ("title", "description", "default", "examples")
    }


def _generate_pydantic_schemas(all_hints: list[Any]) -> tuple[list[Schema], Schema]:
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class LenientGenerator(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def accept_any_value(self, *_: Any) -> Schema:
            return {}

        # A validator that runs before or around pydantic's own may accept any input.
        function_before_schema = function_wrap_schema = accept_any_value  # type: ignore[assignment]
        handle_invalid_for_json_schema = accept_any_value  # type: ignore[assignment]

        def decimal_schema(self, schema: Any) -> Schema:
            result = super().decimal_schema(schema)
            for option in result.get("anyOf", ()):
                if option.get("type") == "string":
                    option["format"] = "decimal"
            return result

        def model_schema(self, schema: Any) -> Schema:
            result, fields = super().model_schema(schema), schema["cls"].__pydantic_fields__
            # A field with an alias is accepted under either name, so neither is required.
            if any(field.validation_alias for field in fields.values()):
                required = [name for name in result.get("required", ()) if name in fields]
                return {**result, "required": required, "additionalProperties": True}
            return result

    try:
        adapters = [(key, "validation", TypeAdapter(hint)) for key, hint in enumerate(all_hints)]
        items, definitions = TypeAdapter.json_schemas(adapters, schema_generator=LenientGenerator)  # type: ignore[arg-type]
    except Exception:  # The first call that uses an unsupported hint reports it.
        return [{} for _ in all_hints], {}
    return list(items.values()), definitions
