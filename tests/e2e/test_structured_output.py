"""Grammars inside Triton's process."""

import json

import jsonschema
import pytest

from headrace_client import ClientError
from tests.support.schemas import SCHEMAS, chain


def guided(schema):
    return {
        "guided_decoding_guide_type": "json_schema",
        "guided_decoding_guide": json.dumps(schema),
    }


def test_streamed_answers_validate(script):
    for schema in SCHEMAS:
        pieces = list(script.client.stream("count", temperature=1, seed=0, **guided(schema)))
        jsonschema.validate(json.loads("".join(piece.text for piece in pieces)), schema)
        assert pieces[-1].finish_reason == "stop"


def test_a_schema_that_overflows_the_compilers_stack_is_only_refused(script):
    with pytest.raises(ClientError, match="nested too deeply") as refusal:
        script.client.generate("count", **guided(chain(20000)))
    assert refusal.value.status == "INVALID_ARGUMENT"
    assert script.client.generate("count", **guided(chain(300))).text == "7"
