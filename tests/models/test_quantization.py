import logging
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from headrace import LLM, InvalidOptionError, RaggedEngine, SamplingParams
from headrace.engine.calibration import written_texts
from headrace.engine.export import export_model
from headrace.models.families import read_decoder
from headrace.models.recording import record_inputs
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.quantized import INT4
from headrace.options import SourceOptions
from headrace.store.source import Source
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.fitting import fitted
from headrace.weights.loading import WeightReader
from headrace.weights.sharding import Shard
from tests.support.checkpoints import (
    GRANITE,
    LLAMA_VARIANTS,
    MIXTURES,
    OTHER_BLOCKS,
    PIECES,
    SMOLLM,
    oracle,
    sentencepiece_tokenizer,
    tiny_cohere2,
    tiny_deepseek,
    tiny_gemma3,
    tiny_gemma4,
    tiny_gpt2,
    tiny_llama,
    tiny_qwen3_5,
)
from tests.support.engines import divergence, ragged_logits, random_prompt
from tests.support.reference import dequantized


def output(folder, **options):
    params = SamplingParams(max_tokens=20, logprobs=3)
    return LLM(folder, **options).generate([random_prompt(50)], params)


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    "write", [tiny_llama, tiny_gpt2, tiny_gemma3, *MIXTURES, *LLAMA_VARIANTS, *OTHER_BLOCKS]
)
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


def test_fp8_is_rounded_at_load_and_kept_by_an_export(tiny, tmp_path):
    RaggedEngine(tiny, quantization="fp8").serialize(tmp_path)
    assert output(tmp_path) == output(tiny, quantization="fp8")
    RaggedEngine(tiny, quantization="int8").serialize(tmp_path.with_suffix(".int8"))
    assert size(tmp_path) == pytest.approx(size(tmp_path.with_suffix(".int8")), rel=0.01)
    [(ours, _)], [(whole, _)] = (ragged_logits(e, [random_prompt(50)]) for e in (tmp_path, tiny))
    assert 1e-3 < (ours - whole).norm() / whole.norm() < 0.2
    with pytest.raises(InvalidOptionError, match="'int8', but this export is fp8 already"):
        LLM(tmp_path, quantization="int8")


def export_int4(source, target, calibrate=True, quantization="int4"):
    options = SourceOptions(model=str(source), quantization=quantization)
    export_model(Source.fetch(options), target, calibrate)
    return target


def test_fitting_moves_the_error_to_where_the_inputs_are_not():
    torch.manual_seed(0)
    weight, basis, quantize = torch.randn(50, 100), torch.randn(10, 100), CpuBackend(1).quantize
    sample, unseen = torch.randn(2, 500, 10) @ basis
    plain, fit = (
        dequantized(each) - weight
        for each in (quantize(weight, INT4), fitted(weight, sample, quantize))
    )
    assert (unseen @ fit.T).norm() < 0.5 * (unseen @ plain.T).norm()
    assert fitted(weight, sample[:0], quantize).codes.equal(quantize(weight, INT4).codes)


@pytest.mark.parametrize(
    "write", [tiny_gemma3, tiny_gpt2, MIXTURES[1], tiny_qwen3_5, tiny_gemma4, tiny_deepseek]
)
def test_calibration_records_what_transformers_multiplies(write, tmp_path):
    folder, texts, backend = write(tmp_path), [random_prompt(60), random_prompt(9)], CpuBackend(1)
    decoder, model, seen = read_decoder(folder), oracle(folder), []
    reader = WeightReader(
        Checkpoint([folder / "model.safetensors"], decoder.weight_map), "none", backend, Shard()
    )
    out = "delta_out" if write is tiny_qwen3_5 else "attention_out"
    [name] = decoder.layers[-1].weights[out].modules
    [module] = (each for n, each in model.named_modules() if n.endswith(name))
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    for text in texts:
        model(torch.tensor([text]))
    *_, last = record_inputs(decoder, reader, backend, texts)
    torch.testing.assert_close(last[out](0), torch.cat(seen), atol=1e-3, rtol=0)
    if "experts_in" in last:
        block, up = decoder.layers[-1].mlp, model.model.layers[-1].mlp.experts.gate_up_proj
        routed = [last["experts_in"](expert) for expert in range(block.count)]
        assert sum(map(len, routed)) == block.routing.top_k * 69
        gate, rest = (routed[1] @ up[1].T).chunk(2, 1)
        torch.testing.assert_close(
            last["experts_out"](1), gate * gate.sigmoid() * rest, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("write", [tiny_llama, MIXTURES[0]])
def test_a_calibrated_export_has_other_codes_in_the_same_form(write, tmp_path, caplog):
    """Random weights leave little to gain. The slow test below shows the gain on real ones."""
    source = write(tmp_path / "source")
    with caplog.at_level(logging.INFO, "headrace"):
        plain, fit = (export_int4(source, tmp_path / str(each), each) for each in (False, True))
    assert "Calibrating: layer 1 of 2" in caplog.text and size(plain) == size(fit)
    for name, tensor in load_file(fit / "fused-0001.safetensors").items():
        is_same = tensor.equal(load_file(plain / "fused-0001.safetensors")[name])
        assert is_same == (tensor.dtype != torch.uint8), name
    assert divergence(fit, oracle(source)) < 1.3 * divergence(plain, oracle(source))
    with pytest.raises(InvalidOptionError, match="quantized already; --calibrate needs the orig"):
        export_int4(plain, tmp_path / "again")
    with pytest.raises(InvalidOptionError, match="'int8', but --calibrate fits int4"):
        export_int4(source, tmp_path / "again", quantization="int8")


@pytest.mark.parametrize(
    ("template", "chats"),
    [
        (
            "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}",
            True,
        ),
        ("{{ raise_exception('never') }}", False),
    ],
)
def test_calibration_asks_its_questions_if_the_chat_template_takes_them(tmp_path, template, chats):
    folder = sentencepiece_tokenizer(tiny_llama(tmp_path, vocab_size=len(PIECES)))
    source = Source.fetch(SourceOptions(model=str(folder), chat_template=template))
    prompts = [text[:-128] for text in written_texts(source, 256)]
    texts = AutoTokenizer.from_pretrained(folder).batch_decode(prompts)
    assert any("a night train" in text for text in texts) == chats


def test_a_model_on_transformers_modules_refuses_it(tmp_path):
    with pytest.raises(InvalidOptionError, match="quantization is 'int8', which needs the tuned"):
        LLM(tiny_cohere2(tmp_path), quantization="int8")


def expected_on_text(model):
    """Some tokens of Python's reference manual, and the log probabilities after each."""
    text = "\n".join(topics[name] for name in sorted(topics))[:6000]
    ids = AutoTokenizer.from_pretrained(model)(text).input_ids[:1024]
    with torch.no_grad():
        return ids, oracle(model)(torch.tensor([ids])).logits[0].log_softmax(-1)


def kl_on_text(model, judged, **options):
    (ids, expected), engine = judged, RaggedEngine(model, kv_cache_tokens=2048, **options)
    ours = torch.cat([engine.put([0], [[token]]) for token in ids])
    return (expected.exp() * (expected - ours.log_softmax(-1))).sum(-1).mean()


@pytest.mark.slow
def test_each_arithmetic_keeps_within_its_kl_on_a_real_model(tmp_path):
    folder, judged = SMOLLM, expected_on_text(SMOLLM)
    for model, options, most in [
        (folder, {}, 2e-4),
        (folder, {"dtype": "bfloat16"}, 2e-4),
        (folder, {"kv_cache_dtype": "int8"}, 1e-3),
        (folder, {"quantization": "int8"}, 3e-3),
        (export_int4(folder, tmp_path / "fit"), {}, 0.13),
    ]:
        assert kl_on_text(model, judged, **options) < most, options


@pytest.mark.slow
def test_the_default_arithmetic_keeps_within_its_kl_on_a_real_mixture():
    assert kl_on_text(GRANITE, expected_on_text(GRANITE)) < 2e-4
