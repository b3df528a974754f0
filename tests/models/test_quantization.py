import pytest

from headrace import LLM, InvalidOptionError, RaggedEngine, SamplingParams
from tests.support.checkpoints import (
    LLAMA_VARIANTS,
    MIXTURES,
    tiny_cohere2,
    tiny_gemma3,
    tiny_gpt2,
    tiny_llama,
)
from tests.support.engines import ragged_logits, random_prompt


def output(folder, **options):
    params = SamplingParams(max_tokens=20, logprobs=3)
    return LLM(folder, **options).generate([random_prompt(50)], params)


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize("write", [tiny_llama, tiny_gpt2, tiny_gemma3, *MIXTURES, *LLAMA_VARIANTS])
def test_an_export_keeps_the_quantization_to_the_bit(write, tmp_path):
    source = write(tmp_path / "source")
    errors = []
    for name in ("int8", "int4"):
        RaggedEngine(source, quantization=name).serialize(tmp_path / name)
        expected = output(source, quantization=name)
        assert output(tmp_path / name) == output(tmp_path / name, quantization=name) == expected
        [(ours, _)], [(whole, _)] = (
            ragged_logits(each, [random_prompt(150)]) for each in (tmp_path / name, source)
        )
        # The typical row, since rounding now and then sends a token to another expert.
        errors.append(((ours - whole).norm(dim=1) / whole.norm(dim=1)).median())
    assert 1e-3 < errors[0] < 0.08 and 3 * errors[0] < errors[1] < 0.7
    assert size(tmp_path / "int4") < size(tmp_path / "int8") < size(source)
    with pytest.raises(InvalidOptionError, match="'int4', but this export is int8 already"):
        LLM(tmp_path / "int8", quantization="int4")


def test_a_model_on_transformers_modules_refuses_it(tmp_path):
    with pytest.raises(InvalidOptionError, match="quantization is 'int8', which needs the tuned"):
        LLM(tiny_cohere2(tmp_path), quantization="int8")
