from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import (
    LLM,
    InvalidRequestError,
    RaggedEngine,
    SamplingParams,
    SchedulingError,
    SchedulingResult,
)
from tests.support.checkpoints import TINY_VOCAB, oracle, tiny_gemma3
from tests.support.engines import random_prompt

LIMITS = {"max_model_len": 100, "max_num_seqs": 3, "max_num_batched_tokens": 70}
LIMITS |= {"max_tracked_sequences": 4, "kv_cache_tokens": 160}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_gemma3(tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize("family", ["tiny", "gemma"])
def test_can_schedule_and_query_agree_with_put_and_a_refusal_changes_nothing(family, request):
    folder = request.getfixturevalue(family)
    engine, seen = RaggedEngine(folder, dtype="float32", **LIMITS), Counter()
    empty, texts = engine.free_blocks, [random_prompt(100, uid) for uid in range(6)]
    expected = oracle(folder)(torch.tensor(texts)).logits.detach()
    uid = st.integers(0, 5)
    batches = st.dictionaries(uid, st.sampled_from([1, 2, 15, 16, 17, 33, 60]), max_size=4)
    long_one = st.dictionaries(uid, st.integers(30, 70), min_size=1, max_size=1)

    @settings(max_examples=150)
    @given(st.lists(st.one_of(batches, long_one, uid), min_size=20, max_size=40))
    def run(actions):
        lengths = Counter()
        for action in actions:
            if isinstance(action, int):
                engine.flush(action)
                del lengths[action]
                continue
            before, uids = engine.free_blocks, list(action)
            verdict = engine.can_schedule(uids, action.values())
            seen[verdict] += 1
            for each, count in action.items():
                fitting, blocks = engine.query(each, count, 99)
                assert blocks <= min(before)
                for tried, fits in ((fitting, True), (fitting + 1, False)):
                    if 0 < tried <= count:
                        alone = engine.can_schedule([each], [tried])
                        assert (alone is SchedulingResult.Success) == fits
            tokens = [(texts[u] * 2)[lengths[u] : lengths[u] + n] for u, n in action.items()]
            try:
                logits = engine.put(uids, tokens)
            except SchedulingError as error:
                assert error.result is verdict is not SchedulingResult.Success
                assert verdict.name in str(error) and engine.free_blocks == before
            else:
                assert verdict is SchedulingResult.Success
                lengths.update(action)
                wanted = expected[uids, [lengths[each] - 1 for each in uids]]
                torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)
        for each in lengths:
            engine.flush(each)
        assert engine.free_blocks == empty

    run()
    assert all(seen[result] >= 10 for result in SchedulingResult), seen


def test_block_accounting(tiny, gemma):
    engine = RaggedEngine(tiny, **LIMITS)
    assert (engine.n_kv_cache_groups, engine.free_blocks) == (1, [10])
    assert (engine.query("new", 50, 2), engine.get_remaining_block_capacity("new")) == ((32, 2), 0)
    engine.put(["new"], [torch.arange(20)])
    assert (engine.free_blocks, engine.get_remaining_block_capacity("new")) == ([8], 12)
    assert [engine.query("new", 50, blocks) for blocks in (0, 1, 9)] == [(12, 0), (28, 1), (50, 3)]

    mixed = RaggedEngine(gemma, **LIMITS)
    for _ in range(6):
        mixed.put([0], [range(16)])
    assert (mixed.n_kv_cache_groups, mixed.free_blocks) == (2, [4, 8])


def test_it_rolls_as_the_server_does_and_its_logits_are_the_callers_to_keep(tiny):
    prompt, options = random_prompt(300), {"max_model_len": 40, "context_overflow": "roll"}
    engine = RaggedEngine(tiny, **options)
    kept = [engine.put([0], [prompt[start : start + 100]]) for start in (0, 100, 200)]
    [result] = LLM(tiny, **options).generate([prompt], SamplingParams(max_tokens=1, logprobs=0))
    assert result.token_ids == [kept[2].argmax()] and not kept[0].equal(kept[2])
    assert result.outputs[0].cumulative_logprob == pytest.approx(
        kept[2].log_softmax(-1).max().item()
    )


@pytest.mark.parametrize(
    ("uids", "tokens", "problem"),
    [
        ([1, 1], [[5], [6]], "uids is .*all differ"),
        ([1, 2], [[5]], "length of tokens is 1"),
        ([1, 2], [[5], []], r"tokens\[1\] is \[\]"),
        ([1, 2], [[5], [TINY_VOCAB]], rf"tokens\[1\] is {TINY_VOCAB}"),
        ([1], [5], r"tokens\[0\] is 5"),
        (1, [[5]], "uids is 1"),
        ([[1]], [[5]], r"a uid is \[1\]"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(tiny, uids, tokens, problem):
    engine = RaggedEngine(tiny, **LIMITS)
    with pytest.raises(InvalidRequestError, match=problem):
        engine.put(uids, tokens)
    assert engine.free_blocks == [10]
