"""A step on torch's meta device, whose tensors have no values: any look at one raises.

So nothing in a step can make the host wait for a GPU, and no host tensor strays into it.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace import SamplingParams, StructuredOutputsParams
from headrace.engine.request import Token
from headrace.engine.startup import backend
from headrace.ops.cuda.device import HostDouble
from tests.support import checkpoints
from tests.support.cuda import cuda_llm, graph_replays
from tests.support.engines import random_prompt


class MetaDevice(HostDouble):
    torch_device = torch.device("meta")

    def fill(self, target, array):
        assert target.shape == array.shape and target.dtype == torch.from_numpy(array).dtype

    def upload(self, array):
        return torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, device="meta")

    def download(self, tensor):
        return lambda: np.full(tensor.shape, -1.0 if tensor.is_floating_point() else 20)


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)]
        assert len({each.device for each in tensors if each.ndim}) <= 1, op
        return result


@pytest.mark.parametrize(
    "write",
    [
        checkpoints.tiny_gemma3,
        checkpoints.tiny_gpt2,
        checkpoints.tiny_qwen2_moe,
        *checkpoints.OTHER_BLOCKS[2:],
    ],
)
@pytest.mark.usefixtures("on_kernels")
def test_a_step_never_reads_the_device(tmp_path, monkeypatch, write):
    from triton.runtime.jit import KernelInterface

    launches = []

    def launch(*arguments, **_):
        launches.append({each.device.type for each in arguments if torch.is_tensor(each)})

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: launch)
    monkeypatch.setattr(backend, "find_gpu", lambda *_: MetaDevice())
    folder = checkpoints.sentencepiece_tokenizer(write(tmp_path))
    llm = cuda_llm(folder, dtype="bfloat16", max_num_batched_tokens=40)
    everything = SamplingParams(
        max_tokens=4,
        min_tokens=2,
        stop_token_ids=[9],
        temperature=1,
        top_p=0.5,
        repetition_penalty=2,
        presence_penalty=1,
        logit_bias={5: 1},
        bad_words=["one"],
        logprobs=2,
        prompt_logprobs=1,
    )
    grammar = SamplingParams(
        max_tokens=4, structured_outputs=StructuredOutputsParams(regex="(?s).*")
    )
    for length, params in ((70, everything), (15, grammar)):
        llm.engine.add(llm.input_processor.prepare(random_prompt(length), params))
    events = []
    with NoHostTensors():
        while llm.engine.requests:
            events += llm.engine.step()
    assert [type(event) for event in events] == [Token] * 8
    assert graph_replays(llm) > 0 and set.union(*launches) == {"meta"}
