"""Traverses and rewrites pydantic's core schemas."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from pydantic_core import SchemaValidator

from perdure.shared.payloads.codec.class_fields import DeclaredField

type Schema = dict[str, Any]
# Receives a copy of a node whose children are rewritten, and the node of the enclosing class.
type Rewriter = Callable[[Schema, Schema], Any]

CLASS_TYPES = frozenset({"model", "dataclass", "typed-dict", "named-tuple"})
FIELD_LIST_TYPES = frozenset({"model-fields", "dataclass-args", "typed-dict", "named-tuple"})
_CHILD_KEYS = frozenset(
    {"schema", "definitions", "fields", "choices", "steps", "arguments_schema", "extras_schema"}
    | {f"{name}_schema" for name in ("items", "keys", "values", "lax", "strict", "json", "python")}
)


def rewrite_schema(schema: Schema, rewriter: Rewriter, owner: Schema | None = None) -> Schema:
    """Returns a copy of `schema` in which each node has passed through `rewriter`."""
    owner = schema if schema.get("type") in CLASS_TYPES else owner or {}

    def rewrite_child(child: Any) -> Any:
        if isinstance(child, list | tuple):  # A tuple is a union's choice and its label.
            return type(child)(map(rewrite_child, child))
        return rewrite_schema(child, rewriter, owner) if isinstance(child, dict) else child

    node = dict(schema)
    reference = node.pop("ref", None)
    for key in [key for key in node if key in _CHILD_KEYS]:
        if key in ("fields", "choices") and isinstance(node[key], dict):
            node[key] = {name: rewrite_child(child) for name, child in node[key].items()}
        else:
            node[key] = rewrite_child(node[key])
    node = rewriter(node, owner)
    return node if reference is None else {**node, "ref": reference}


def list_nodes(schema: Schema) -> list[tuple[Schema, Schema]]:
    """Returns each node of `schema`, with the node of its enclosing class or an empty one."""
    nodes = []

    def append_node(node: Schema, owner: Schema) -> Schema:
        nodes.append((node, owner))
        return node

    rewrite_schema(schema, append_node)
    return nodes


def build_validator(schema: Schema, *rewriters: Rewriter) -> SchemaValidator:
    # By default, pydantic uses a model's own validator, and ignores the rewritten node.
    return SchemaValidator(reduce(rewrite_schema, rewriters, schema), _use_prebuilt=False)


def get_extra_behavior(node: Schema, owner: Schema) -> str:
    configured = owner.get("config", {}).get("extra_fields_behavior")
    return node.get("extra_behavior") or configured or "ignore"


def iter_declared_fields(node: Schema, owner: Schema) -> Iterator[DeclaredField]:
    if node.get("type") not in FIELD_LIST_TYPES or "cls" not in owner:
        return
    fields = node["fields"]
    by_name = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
    for index, (name, field) in enumerate(by_name.items()):
        keys = [name, field.get("serialization_alias", name)]
        match field.get("validation_alias"):
            case str(alias) | [str(alias), *_]:
                keys.append(alias)
            case list(paths):
                keys.extend(path[0] for path in paths)
        if node["type"] == "named-tuple":
            keys.append(str(index))
        default = field["schema"].get("default", dataclasses.MISSING)
        yield DeclaredField(owner["cls"], keys, default, field["schema"].get("default_factory"))
