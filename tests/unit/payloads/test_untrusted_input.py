"""Neither external JSON nor stored data can create an object that has side effects."""

import json
from dataclasses import dataclass
from typing import Any

import pytest
from pydantic import BaseModel, ImportString

from perdure import PayloadError
from perdure.shared.payloads.codec import decode, get_codec

side_effects = []


@dataclass
class TemporaryFile:
    path: str

    def __del__(self):
        side_effects.append("deleted")


@dataclass
class Switch:
    name: str
    enabled = property(fset=lambda self, value: side_effects.append("switched"))


class Plugin(BaseModel):
    code: ImportString


class ModelWithPostInit(BaseModel):
    def model_post_init(self, context):
        side_effects.append("built")


class Order(BaseModel):
    notes: dict[str, Any]


@dataclass
class Parcel:
    notes: dict


def build_tagged(tag, cls, **fields):
    return {"$py": tag, "class": f"{__name__}:{cls.__name__}", "value": fields}


@pytest.mark.parametrize("hint", [Order, Parcel, dict[str, Any], Any])
def test_tag_in_external_json_is_not_interpreted(hint):
    codec = get_codec(hint)
    value = codec.validate({"notes": build_tagged("object", ModelWithPostInit)})
    assert codec.decode(codec.encode(value)) == value
    assert side_effects == []


@pytest.mark.parametrize(
    ("stored", "problem"),
    [
        (build_tagged("object", TemporaryFile, path="a"), "TemporaryFile, which has __del__"),
        (build_tagged("model", Plugin, code="json"), "Plugin, which has .* an ImportString"),
    ],
)
def test_stored_data_cannot_name_a_class_with_side_effects(stored, problem):
    with pytest.raises(PayloadError, match=f"names the class {problem}"):
        decode(json.dumps(stored))
    assert side_effects == []


def test_stored_data_cannot_call_a_setter():
    assert decode(json.dumps(build_tagged("object", Switch, name="a", enabled=True))) == Switch("a")
    assert side_effects == []
