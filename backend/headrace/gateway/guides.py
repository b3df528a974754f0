"""The several ways to ask for structured output, as the ensemble's one."""

import json
from typing import Any, NamedTuple

from headrace.gateway.bodies import Generation, StructuredOutputs
from headrace.gateway.errors import ApiError


class Guide(NamedTuple):
    # The request's field that it came from.
    field: str
    kind: str
    value: Any

    def inputs(self) -> dict[str, str]:
        text = self.value if isinstance(self.value, str) else json.dumps(self.value)
        return {"guided_decoding_guide_type": self.kind, "guided_decoding_guide": text}


def guide_of(body: Generation) -> Guide | None:
    newer = body.structured_outputs or StructuredOutputs()
    guides = [
        Guide("structured_outputs.json", "json_schema", newer.definition),
        Guide("structured_outputs.json_object", "json", "" if newer.json_object else None),
        Guide("structured_outputs.regex", "regex", newer.regex),
        Guide("structured_outputs.choice", "choice", newer.choice),
        Guide("structured_outputs.grammar", "ebnf_grammar", newer.grammar),
        Guide("guided_json", "json_schema", body.guided_json),
        Guide("guided_regex", "regex", body.guided_regex),
        Guide("guided_choice", "choice", body.guided_choice),
        Guide("guided_grammar", "ebnf_grammar", body.guided_grammar),
    ]
    form = body.response_format
    if form and form.type == "json_object":
        guides.append(Guide("response_format", "json", ""))
    elif form and form.type == "json_schema":
        field = "response_format.json_schema"
        if form.json_schema is None:
            raise ApiError(f"{field} is missing; the type json_schema requires it", field)
        guides.append(Guide(field, "json_schema", form.json_schema.definition))
    given = [guide for guide in guides if guide.value is not None]
    if len(given) > 1:
        first, second = given[0].field, given[1].field
        raise ApiError(f"{first} and {second} are both given; send only one", second)
    return given[0] if given else None
