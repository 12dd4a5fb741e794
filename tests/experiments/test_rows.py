"""The stored keys of benchmark rows are independent of Python names."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from bcr_core.errors import InputError
from bcr_core.evaluation.attributes import Colour, Detail, Noun, PromptAnswer, TargetAttributes, Text
from bcr_core.experiments.bench.rows import BenchRow, CheckRow, deserialise_attributes, serialise_attributes
from bcr_core.images.boxes import Box

RELEASED_RECORDS = json.loads((Path(__file__).parent / "format1_0.2.0/contents.json").read_text())
DETAILS = (
    Noun("lanyard"),
    Text("ADA 42", "badge", 0.25, ("What is written?",), ("the",)),
    Colour("blue", "jacket"),
    PromptAnswer("Ada", "Who is it?", True),
)
ATTRIBUTES = [TargetAttributes("badge", (Box(1, 2, 3, 4),), DETAILS, True, (Box(5, 6, 7, 8),)), TargetAttributes(None)]


def test_deserialise_attributes_parses_released_records():
    assert deserialise_attributes(RELEASED_RECORDS) == ATTRIBUTES


def test_attributes_round_trip_through_json():
    assert deserialise_attributes(json.loads(json.dumps(serialise_attributes(ATTRIBUTES)))) == ATTRIBUTES


def test_every_detail_class_and_field_is_serialised():
    assert {type(detail) for detail in DETAILS} == set(Detail.__subclasses__())
    record = serialise_attributes(ATTRIBUTES)[0]
    assert len(record) == len(fields(TargetAttributes))
    assert [len(detail) - 1 for detail in record["details"]] == [len(fields(detail)) for detail in DETAILS]


def test_unknown_detail_kind_is_rejected():
    with pytest.raises(InputError, match="'Shape'"):
        deserialise_attributes([{**RELEASED_RECORDS[1], "details": [{"kind": "Shape", "value": "round"}]}])


@pytest.mark.parametrize(
    ("row_type", "keys"),
    [
        (BenchRow, "picture picture_sha256 reach shortened invented grid judges contents checks by_name"),
        (CheckRow, "cells by_name as_saved"),
    ],
)
def test_released_keys_remain_declared(row_type, keys):
    """Rows allow extra keys, so a renamed field would silently take its default."""
    assert set(keys.split()) <= {field.alias or name for name, field in row_type.model_fields.items()}
