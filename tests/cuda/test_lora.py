"""Adapters on the GPU path, against the CPU's."""

import shutil

import pytest

from headrace import EngineError, LoRARequest, ModelError, SamplingParams
from tests.support.cuda import assert_same_answers, cpu_llm, cuda_llm, graph_replays
from tests.support.engines import random_prompt, stats
from tests.support.lora import random_adapter

pytestmark = [pytest.mark.triton_kernels, pytest.mark.usefixtures("on_fallbacks")]


@pytest.mark.parametrize("eager", [False, True])
def test_adapters_share_steps_and_take_turns_in_their_slots(tiny, tmp_path, eager):
    configs = {
        "a": {"r": 11},
        "b": {"target_modules": ["v_proj"]},
        "c": {"rank_pattern": {"up_proj": 2}},
    }
    adapters = {
        n: random_adapter(tiny, tmp_path / n, ord(n), **each) for n, each in configs.items()
    }
    names = ["a", "", "b", "c", "a", ""]
    prompts = [random_prompt(3 + 2 * number) for number in range(len(names))]
    params = [SamplingParams(max_tokens=7, logprobs=2, lora_name=name) for name in names]
    options = {"lora_modules": adapters, "max_loras": 2, "max_num_batched_tokens": 12}
    llm, wanted = (
        cuda_llm(tiny, enforce_eager=eager, **options),
        cpu_llm(tiny, **options).generate(prompts, params),
    )
    assert_same_answers(llm.generate(prompts, params), wanted)
    assert stats(llm).lora_loads >= 3
    for number in (1, 2):  # the graphs without adapters' products, and those with them
        before = graph_replays(llm)
        assert_same_answers(llm.generate([prompts[number]], params[number]), [wanted[number]])
        assert eager or graph_replays(llm) >= before + 7


def test_an_adapter_counts_once_after_another_could_not_be_read_into_its_slot(tiny, tmp_path):
    adapters = {name: random_adapter(tiny, tmp_path / name, ord(name)) for name in "abc"}
    llm = cuda_llm(tiny, lora_modules=adapters, max_loras=2, enable_prefix_caching=False)

    def run(name):
        return llm.generate([[10, 11]], SamplingParams(max_tokens=3, logprobs=0, lora_name=name))

    first, _ = run("a"), run("b")
    shutil.rmtree(adapters["c"])
    with pytest.raises(EngineError, match="the adapter 'c'"):
        run("c")
    assert_same_answers(run("a"), first)
    assert stats(llm).lora_loads == 3


def test_a_rank_above_the_room_in_the_slots_is_refused(tiny, tmp_path):
    llm, large = cuda_llm(tiny, enable_lora=True), random_adapter(tiny, tmp_path, r=65)
    with pytest.raises(ModelError, match="it has rank 65, but max_lora_rank is 64"):
        llm.generate([[10]], lora_request=LoRARequest("large", 1, large))
