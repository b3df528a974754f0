"""Penalties, biases and bans, against a plain decoding loop on transformers."""

import itertools
from collections import Counter

import pytest
import torch

from headrace import LLM, SamplingParams
from headrace.execution.draws import Draws
from headrace.execution.logits_processors import BadPhrases
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.sampling import Edits
from headrace.step import SamplingSpec
from tests.support.checkpoints import oracle
from tests.support.engines import random_prompt

PROMPT = random_prompt(120)
LENGTH = 60


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, dtype="float32")


@pytest.fixture(scope="module")
def model(tiny):
    return oracle(tiny).requires_grad_(False)


def generate(llm, **fields):
    return llm.generate([PROMPT], SamplingParams(max_tokens=LENGTH, **fields))[0]


def decode_by_hand(model, adjust):
    output = []
    for _ in range(LENGTH):
        logits = model(torch.tensor([PROMPT + output])).logits[0, -1]
        adjust(logits, output)
        output.append(int(logits.argmax()))
    return output


def test_repetition_penalty_matches_transformers(llm, model):
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=LENGTH, repetition_penalty=1.6)
    tokens = generate(llm, repetition_penalty=1.6).token_ids
    assert tokens == expected[0, len(PROMPT) :].tolist() != generate(llm).token_ids


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1.0, 0.4)])
def test_presence_and_frequency_penalties_count_the_output(llm, model, presence, frequency):
    def adjust(logits, output):
        for token, count in Counter(output).items():
            logits[token] -= presence + frequency * count

    tokens = generate(llm, presence_penalty=presence, frequency_penalty=frequency).token_ids
    assert tokens == decode_by_hand(model, adjust) != generate(llm).token_ids


def test_logit_bias(llm, model):
    plain = generate(llm).token_ids
    bias = {plain[0]: -torch.inf, 7: 3.0}

    def adjust(logits, _):
        for token, value in bias.items():
            logits[token] += value

    tokens = generate(llm, logit_bias=bias).token_ids
    assert tokens == decode_by_hand(model, adjust)
    assert 7 in tokens and plain[0] not in tokens


def test_a_bad_phrase_bans_its_last_token_only_after_the_rest():
    phrases, banned = BadPhrases({(): [1], (2,): [3], (4, 2): [5]}), []
    for token in (2, 4, 2, 0):
        logits, edits = torch.zeros(1, 6), Edits()
        phrases.edit(edits, 0)
        CpuBackend(1).edit(logits, edits)
        banned.append(logits[0].isinf().nonzero().flatten().tolist())
        phrases.accept(token)
    assert banned == [[1], [1, 3], [1], [1, 3, 5]]


def test_log_probabilities_are_the_models_own_whatever_the_sampling(llm, model):
    result = generate(llm, logprobs=3, temperature=2.0, top_k=50, seed=1, logit_bias={7: 4.0})
    logits = model(torch.tensor([PROMPT + result.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    rows = logits.log_softmax(-1)
    for token, entries, row in zip(result.token_ids, result.logprobs, rows, strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(entries) == list(dict.fromkeys([token, *order[:3]]))
        for token_id, entry in entries.items():
            assert entry.logprob == pytest.approx(float(row[token_id]), abs=1e-3)
            assert entry.rank == order.index(token_id) + 1
    total = float(rows[range(LENGTH), result.token_ids].sum())
    assert result.outputs[0].cumulative_logprob == pytest.approx(total, abs=1e-2)


def test_sampled_tokens_follow_the_models_probabilities(llm, model):
    params = SamplingParams(max_tokens=1, temperature=0.5, n=1000, seed=0)
    firsts = torch.tensor([out.token_ids[0] for out in llm.generate([[5]], params)[0].outputs])
    expected = (model(torch.tensor([[5]])).logits[0, -1] / 0.5).softmax(-1)
    shares = firsts.bincount(minlength=len(expected)) / len(firsts)
    assert expected.max() > 0.08
    torch.testing.assert_close(shares, expected, atol=0.04, rtol=0)


def test_random_numbers_differ_by_seed_sequence_and_position():
    draws, numbers = Draws(1), set()
    for seed, index in itertools.product((-1, 0, 1, 2**63), range(10)):
        draws.admit(0, SamplingSpec(temperature=1, seed=seed, index=index))
        numbers.update(draws.at([0] * 100, range(100))[:, -1])
    assert sum(numbers) / len(numbers) == pytest.approx(0.5, abs=0.02)
    assert len(numbers) == 4000
    assert 0 <= min(numbers) < 0.01 and 0.99 < max(numbers) < 1
