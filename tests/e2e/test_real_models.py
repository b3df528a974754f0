"""Real checkpoints through real Triton, against transformers in fp32."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from openai import OpenAI
from transformers import AutoTokenizer

from tests.e2e.conftest import served
from tests.support.checkpoints import GPT2, GRANITE, ROUNDING, SMOLLM, oracle
from tests.support.triton import Triton, as_list

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Der Bär aß 龜 und",
    "A water mill takes its power from a channel called a headrace. " * 7 + "In short,",
]
TOKENS = 32
# It runs on transformers' modules.
PYTHIA = "EleutherAI/pythia-70m"


def greedy(model, prompt_ids):
    output = model.generate(
        torch.tensor([prompt_ids]),
        attention_mask=torch.ones(1, len(prompt_ids)),
        max_new_tokens=TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, len(prompt_ids) :].tolist()
    return ids, torch.cat(output.logits).log_softmax(-1)[range(len(ids)), ids].tolist()


def assert_matches_transformers(triton: Triton, name, tolerance):
    model, tokenizer = oracle(name), AutoTokenizer.from_pretrained(name)
    fields = {"max_tokens": TOKENS, "return_log_probs": True}
    with ThreadPoolExecutor(12) as pool:
        whole = pool.map(lambda text: triton.generate(text_input=text, **fields), PROMPTS)
        events = pool.map(lambda text: triton.generate_stream(text_input=text, **fields), PROMPTS)
        pieces = pool.map(lambda text: list(triton.client.stream(text, **fields)), PROMPTS)
    for prompt, answer, over_http, over_grpc in zip(PROMPTS, whole, events, pieces, strict=True):
        prompt_ids = tokenizer(prompt).input_ids
        ids, logprobs = greedy(model, prompt_ids)
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert (as_list(answer["output_ids"]), answer["text_output"]) == (ids, text)
        assert as_list(answer["output_log_probs"]) == pytest.approx(logprobs, abs=tolerance)
        assert answer["cum_log_probs"] == pytest.approx(sum(logprobs), abs=10 * tolerance)
        assert answer["num_input_tokens"] == len(prompt_ids)
        assert answer["num_output_tokens"] == len(ids)

        assert len(over_http) > 1 and len(over_grpc) > 1
        assert "".join(event["text_output"] for event in over_http) == text
        assert "".join(piece.text for piece in over_grpc) == text
        assert [token for piece in over_grpc for token in piece.token_ids] == ids
        assert sum(event["num_output_tokens"] for event in over_http) == len(ids)
        slack = 10 * tolerance * (name == PYTHIA)  # transformers' modules round by batch size
        assert abs(over_http[-1]["cum_log_probs"] - answer["cum_log_probs"]) <= slack
        reasons = [event["finish_reason"] for event in over_http]
        assert reasons == [""] * (len(reasons) - 1) + [answer["finish_reason"]]


def test_smollm2_matches_transformers(smollm):
    assert_matches_transformers(smollm, SMOLLM, ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM, GPT2, PYTHIA, GRANITE])
def test_in_float32_models_match_transformers_closely(model):
    flags = ["--dtype=float32"] * (model in (SMOLLM, GRANITE))  # for the others it is the default
    with served(model, "--kv-cache-tokens=2048", *flags) as triton:
        # Pythia's logits pass 1,000, where fp32 rounding alone moves transformers' own by 7e-4.
        assert_matches_transformers(triton, model, 5e-3 if model == PYTHIA else 1e-3)
        assert triton.metric("prefix_cache_hit_tokens_total") > 0


@pytest.mark.slow
def test_granite_calls_a_tool_and_reads_its_result():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "weather", "description": "The weather in a city.", "parameters": city}
    fields = {"tools": [{"type": "function", "function": function}], "temperature": 0}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with served(GRANITE, "--kv-cache-tokens=2048") as triton:
        client = OpenAI(base_url=f"http://127.0.0.1:{triton.ports.http}/v1", api_key="unused")
        ask = partial(client.chat.completions.create, model="ensemble", max_tokens=60, **fields)
        said = ask(messages=messages).choices[0].message
        [call] = said.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "weather",
            {"city": "Oslo"},
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, 17 degrees of frost"}
        assert "17" in ask(messages=[*messages, said, result]).choices[0].message.content


def test_chat_matches_transformers_and_ends_by_itself(smollm):
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    prompt_ids = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    answer = smollm.generate(messages=json.dumps(messages))
    assert answer["output_ids"] == greedy(oracle(SMOLLM), prompt_ids)[0]
    assert (answer["finish_reason"], answer["num_input_tokens"]) == ("stop", len(prompt_ids))
    assert "Rome" in answer["text_output"] and "<|im_end|>" not in answer["text_output"]
