import json

import pytest

pytestmark = pytest.mark.slow
PROMPT = "Once upon a time"
PROGRAM = """
import json, sys
import litellm

litellm.telemetry, litellm.suppress_debug_info = False, True
# Or it would ask the hub for a chat template.
template = {"chat_template": "{{ messages[0].content }}"}
litellm.known_tokenizer_config["model"] = {"status": "success", "tokenizer": template}

def ask(**more):
    messages = [{"role": "user", "content": sys.argv[2]}]
    return litellm.completion("triton/model", messages, api_base=sys.argv[1], **more)

whole = ask(max_tokens=20).choices[0].message.content
pieces = [each.choices[0].delta.content or "" for each in ask(max_tokens=20, stream=True)]
try:
    ask(max_tokens=-1)
except litellm.BadRequestError as error:
    print(json.dumps([whole, pieces, str(error)]))
"""


def test_the_triton_provider_completes_streams_and_hears_refusals(smollm, outside):
    route = f"http://127.0.0.1:{smollm.ports.http}/v2/models/ensemble/generate"
    whole, pieces, refusal = json.loads(outside("python", "-c", PROGRAM, route, PROMPT))
    assert whole == "".join(pieces) == smollm.client.generate(PROMPT, max_tokens=20).text
    assert len(pieces) > 2 and "max_tokens is -1" in refusal
