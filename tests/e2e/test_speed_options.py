import pytest

from headrace import LLM, SamplingParams
from tests.e2e.conftest import served
from tests.support.checkpoints import SMOLLM

PROMPT = "The mill stands where the river bends, and its wheel turns all day. " * 3 + "The mill"


@pytest.mark.slow
def test_quantization_drafts_and_an_itl_target_together_stream_the_plain_engines_tokens():
    [expected] = LLM(SMOLLM, quantization="int8").generate(PROMPT, SamplingParams(max_tokens=48))
    flags = ["--quantization=int8", "--speculative=ngram", "--target-itl-ms=100"]
    with served(SMOLLM, *flags) as triton:
        pieces = list(triton.client.stream(PROMPT, max_tokens=48))
        assert (
            triton.metric("draft_tokens_total") >= triton.metric("accepted_draft_tokens_total") > 0
        )
    assert [token for piece in pieces for token in piece.token_ids] == expected.token_ids
    assert "".join(piece.text for piece in pieces) == expected.text
