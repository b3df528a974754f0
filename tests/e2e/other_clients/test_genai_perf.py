import json

import pytest

from tests.support.docs import documented

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["tensorrtllm", "vllm"])
def test_genai_perf_by_the_commands_in_the_docs(smollm, outside, tmp_path, backend):
    [command] = [each for each in documented("genai-perf", smollm) if backend in each]
    assert f"http://127.0.0.1:{smollm.ports.metrics}/metrics" in command
    before = smollm.metric("generated_tokens_total")
    outside(*command)
    assert smollm.metric("generated_tokens_total") == before + 16 * 32
    [file] = tmp_path.glob("artifacts/*/profile_export_genai_perf.json")
    figures = json.loads(file.read_text())
    assert figures["request_count"]["avg"] == 16
    # It counts by tokenizing the text again. An echoed prompt would make it 96.
    assert figures["output_sequence_length"]["avg"] == pytest.approx(32, abs=3)
    assert 0 < figures["time_to_first_token"]["avg"] < figures["request_latency"]["avg"]
