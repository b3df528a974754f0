import json

import pytest

pytestmark = pytest.mark.slow
PROGRAM = """
import json, sys
from llama_index.llms.nvidia_triton import NvidiaTriton

llm = NvidiaTriton(server_url=sys.argv[1])
whole = llm.complete("count").text
pieces = [each.delta for each in llm.stream_complete("wide")]
print(json.dumps([whole, pieces]))
"""


def test_nvidia_triton_completes_and_streams(script, outside):
    whole, pieces = json.loads(outside("python", "-c", PROGRAM, script.url))
    assert whole == " one two three four five six"
    assert "".join(pieces) == "龜🫠 done"
