import pytest

from headrace import LLM, SamplingParams
from scripts.server import HEADRACE, launched
from tests.support.checkpoints import PIECES, sentencepiece_tokenizer, tiny_llama
from tests.support.triton import Triton


@pytest.mark.slow
@pytest.mark.triton_kernels
def test_the_gpu_path_serves_through_triton_and_a_cancel_frees_it(tmp_path):
    folder = sentencepiece_tokenizer(tiny_llama(tmp_path, vocab_size=len(PIECES)))
    [expected] = LLM(folder).generate("count one", SamplingParams(max_tokens=5))
    limits = ["--max-num-batched-tokens=4", "--kv-cache-tokens=512"]
    command = [HEADRACE, "serve", folder, "--device=cuda", "--dtype=float32", *limits]
    with launched(command) as server, (triton := Triton(server.ports)).client as client:
        assert client.generate("count one", max_tokens=5).token_ids == expected.token_ids
        with client.stream("count", max_tokens=500) as stream:
            next(iter(stream))
        triton.assert_healthy()
        assert triton.metric("generated_tokens_total") < 400
    assert "float32 on " in "".join(server.output) and "WARNING" not in "".join(server.output)
