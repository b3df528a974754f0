"""The several ways to ask for structured output, as the ensemble's one."""

import json
from typing import Any, NamedTuple

from headrace.gateway.bodies import GenerationBody, StructuredOutputs
from headrace.gateway.errors import ApiError
from headrace.triton_models.contracts.tensors import GUIDE_TYPES


class OutputFormat(NamedTuple):
    # The request's field that it came from.
    field: str
    # A field of StructuredOutputsParams, or the guide type of tool calls.
    kind: str
    value: Any

    def inputs(self) -> dict[str, str]:
        text = self.value if isinstance(self.value, str) else json.dumps(self.value)
        kind = GUIDE_TYPES.get(self.kind, self.kind)
        return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}


def output_format_of(body: GenerationBody) -> OutputFormat | None:
    newer = dict(body.structured_outputs or StructuredOutputs())
    newer |= {"json": newer["definition"], "json_object": "" if newer["json_object"] else None}
    guides = [OutputFormat(f"structured_outputs.{k}", k, newer[k]) for k in GUIDE_TYPES]
    guides += [
        OutputFormat(f"guided_{k}", k, getattr(body, f"guided_{k}", None)) for k in GUIDE_TYPES
    ]
    form = body.response_format
    if form and form.type == "json_object":
        guides.append(OutputFormat("response_format", "json_object", ""))
    elif form and form.type == "json_schema":
        field = "response_format.json_schema"
        if form.json_schema is None:
            raise ApiError(f"{field} is missing; the type json_schema requires it", field)
        guides.append(OutputFormat(field, "json", form.json_schema.definition))
    given = [guide for guide in guides if guide.value is not None]
    if len(given) > 1:
        first, second = given[0].field, given[1].field
        raise ApiError(f"{first} and {second} are both given; send only one", second)
    return given[0] if given else None
