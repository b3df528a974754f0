"""Embeddings and scores equal sentence-transformers', and do not depend on the batch."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from headrace import LLM, InvalidOptionError, InvalidRequestError, ModelError, RaggedEngine
from headrace.engine.export import export_model
from headrace.options import SourceOptions
from headrace.store.source import Source
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engines import stats
from tests.support.pooling import (
    E5,
    MARCO,
    MINILM,
    TEXTS,
    embeddings,
    scores,
    text_of,
    their_embeddings,
    their_scores,
    tiny_embedder,
    tiny_reranker,
)

PROMPTS = {"query": "aa bb cc ", "document": "dd "}
PROSE = [
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "",
    "  Zürich, 東京 and [SEP] 🫠\n",
    "A mill race carries water from a river to the wheel. " * 60,
]


def exact(folder, **options):
    return LLM(folder, dtype="float32", **options)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("embedder"), prompts=PROMPTS)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return tiny_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.mark.parametrize(
    "model_type, mode, normalizes",
    [
        ("bert", "mean", True),
        ("bert", "cls", False),
        ("bert", ("max", "mean_sqrt_len_tokens", "cls", "lasttoken"), False),
        ("xlm-roberta", "mean", False),
        ("qwen3", "lasttoken", True),
        ("qwen3", "weightedmean", False),
    ],
)
def test_embeddings_equal_theirs_with_the_same_bits_in_any_batch(
    tmp_path, model_type, mode, normalizes
):
    folder = tiny_embedder(tmp_path, model_type, mode, normalizes)
    texts = [*TEXTS, "aa <pad> bb"]
    expected = their_embeddings(folder, texts)
    assert_allclose(embeddings(exact(folder), texts), expected, atol=1e-4)
    together = embeddings(LLM(folder), texts)
    assert 0 < abs(together - expected).max() < 0.01 * abs(expected).max()
    # Steps shorter than most inputs, and a cache that holds few.
    narrow = LLM(folder, max_num_batched_tokens=9, kv_cache_tokens=112, num_threads=1)
    assert np.array_equal(embeddings(narrow, texts[::-1])[::-1], together)
    assert np.array_equal([embeddings(narrow, text)[0] for text in texts], together)
    assert (stats(narrow).kv_blocks_used, stats(narrow).generated_tokens) == (0, 0)
    assert bool(stats(narrow).prefix_cache_hit_tokens) == (mode == "lasttoken")


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_scores_equal_theirs_also_when_pairs_are_cut(tmp_path, model_type):
    llm = exact(folder := tiny_reranker(tmp_path, model_type))
    ours = scores(llm, TEXTS[2], TEXTS)
    assert_allclose(ours, their_scores(folder, TEXTS[2], TEXTS), atol=1e-5)
    assert ours[3] == scores(llm, TEXTS[2], TEXTS[3])[0]
    logits = scores(llm, TEXTS[2], TEXTS, use_activation=False)
    assert_allclose(1 / (1 + np.exp(-logits)), ours, atol=1e-6)
    # Which is longer shows only at their ends. They have few tokens, since the oracle's memory
    # grows with the product of the two counts.
    first, *longer = (text_of(300) + " " * 20_000 + text_of(words) for words in (40, 90, 50, 30))
    longer.append(TEXTS[3] * 2)
    for most in (30, 31):
        cut = scores(llm, first, longer, truncate_prompt_tokens=most)
        assert_allclose(cut, their_scores(folder, first, longer, max_length=most), atol=1e-5)
        for query in TEXTS[1:5]:
            cut = scores(llm, query, TEXTS, truncate_prompt_tokens=most)
            assert_allclose(cut, their_scores(folder, query, TEXTS, max_length=most), atol=1e-5)


def test_inputs_share_steps_with_no_padding(embedder):
    llm, steps = LLM(embedder, max_num_batched_tokens=128), []
    forward = llm.engine.runner.forward
    llm.engine.runner.forward = lambda batch: steps.append(batch.spans.lengths) or forward(batch)
    lengths = [len(each.prompt_token_ids) for each in llm.embed(TEXTS)]
    assert len(steps) == 2 and sorted(steps[0] + steps[1]) == sorted(lengths)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_come_from_the_checkpoint(tmp_path, include_prompt):
    settings = {"prompts": PROMPTS, "default_prompt_name": "document"}
    llm = exact(folder := tiny_embedder(tmp_path, include_prompt=include_prompt, **settings))
    for name in (None, "query"):
        expected = their_embeddings(folder, TEXTS, prompt_name=name)
        assert_allclose(embeddings(llm, TEXTS, prompt_name=name), expected, atol=1e-5)
    cosines = embeddings(llm, TEXTS) @ embeddings(llm, TEXTS[2], prompt_name="query")[0]
    assert_allclose(scores(llm, TEXTS[2], TEXTS), cosines, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 16}),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 10}}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 10}}}),
        ("sentence_xlm-roberta_config.json", {"max_seq_length": 10}),
    ],
)
def test_a_checkpoints_rarer_settings_apply(embedder, tmp_path, file, settings):
    folder = shutil.copytree(embedder, tmp_path / "model")
    if not (folder / file).exists():
        (folder / "sentence_bert_config.json").rename(folder / file)
    edit_json(folder / file, **settings)
    ours = embeddings(exact(folder), TEXTS, truncate_prompt_tokens=-1)
    assert_allclose(ours, their_embeddings(folder, TEXTS), atol=1e-5)


def test_texts_go_through_a_chat_template_if_the_checkpoint_says_so(tmp_path):
    (tmp_path / "plain").mkdir()
    template = "{% for m in messages %}{{ m.role[0] }} aa {{ m.content }} bb</s>{% endfor %}"
    (tmp_path / "plain/chat_template.jinja").write_text(template)
    folder = tiny_embedder(tmp_path, "qwen3", "lasttoken", length=30, prompts=PROMPTS)
    assert '"message"' in (folder / "sentence_bert_config.json").read_text()
    for name in (None, "query"):
        ours = embeddings(exact(folder), TEXTS, prompt_name=name, truncate_prompt_tokens=-1)
        assert_allclose(ours, their_embeddings(folder, TEXTS, prompt_name=name), atol=1e-5)


def test_dimensions_and_token_ids(embedder):
    llm = exact(embedder)
    short = their_embeddings(embedder, TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert_allclose(embeddings(llm, TEXTS, dimensions=8), short, atol=1e-5)
    results = llm.embed(TEXTS)
    assert llm.embed([each.prompt_token_ids for each in results]) == results


def test_a_long_input_is_refused_unless_it_may_be_cut(embedder):
    llm, texts = exact(embedder), [text_of(98), text_of(99), text_of(50_000), " " * 9999 + "aa"]
    assert len(llm.embed(texts[0])[0].prompt_token_ids) == 100
    with pytest.raises(InvalidRequestError, match="input 1 has 101 tokens, but the limit is 100"):
        llm.embed(texts)
    cut = embeddings(llm, texts, truncate_prompt_tokens=-1)
    assert_allclose(cut, their_embeddings(embedder, texts), atol=1e-5)
    assert len(exact(embedder, max_model_len=128).embed(texts[1])[0].prompt_token_ids) == 101


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"dimensions": 73}, "dimensions is 73; it must be at most the model's 72"),
        ({"dimensions": 0}, "dimensions is 0"),
        ({"prompt_name": "q"}, "prompt_name is 'q'; it must be one of 'document', 'query'"),
        ({"truncate_prompt_tokens": 2}, "at least 3"),
        ({"temperature": 1}, "a keyword is 'temperature'"),
        ({"texts": [[5, 104]]}, "a token id in input 0 is 104"),
        ({"texts": [[5], []]}, "input 1 has no tokens"),
        ({"texts": ["\ud800"]}, "valid UTF-8"),
    ],
)
def test_bad_input_is_named(embedder, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        embeddings(LLM(embedder), **{"texts": "aa"} | fields)


def test_a_request_of_the_other_kind_says_so(embedder, reranker, tiny):
    with pytest.raises(InvalidRequestError, match="generates no text"):
        LLM(embedder).generate("aa")
    with pytest.raises(InvalidRequestError, match="is a reranker"):
        LLM(reranker).embed("aa")
    with pytest.raises(InvalidRequestError, match="generates text"):
        LLM(tiny).embed([[5]])
    with pytest.raises(ModelError, match="generates no text"):
        RaggedEngine(embedder)
    with pytest.raises(InvalidOptionError, match="tensor_parallel_size is 2"):
        LLM(embedder, tensor_parallel_size=2)
    assert len(LLM(tiny, runner="pooling").embed([[5]])[0].outputs.embedding) == 72


def test_what_cannot_run_right_is_refused(tmp_path):
    folder = tiny_embedder(tmp_path / "dense")
    modules = json.loads((folder / "modules.json").read_text())
    modules.insert(2, {"path": "2_Dense", "type": "sentence_transformers.models.Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelError, match="'Dense'"):
        LLM(folder)
    unusual = {"text": {"add_special_tokens": False}}
    edit_json(folder / "sentence_bert_config.json", processing_kwargs=unusual)
    with pytest.raises(ModelError, match=r"processing_kwargs.text.add_special_tokens' is False"):
        LLM(folder)
    with pytest.raises(ModelError, match="with 3 labels"):
        LLM(tiny_reranker(tmp_path / "labels", num_labels=3))
    edit_json((folder := tiny_embedder(tmp_path / "type")) / "config.json", model_type="mpnet")
    with pytest.raises(ModelError, match="its type is 'mpnet'"):
        LLM(folder)
    broken = edit_tensors(
        tiny_embedder(tmp_path / "nan"), lambda all: {n: t * torch.nan for n, t in all.items()}
    )
    with pytest.raises(Exception, match="not finite"):
        LLM(broken).embed("aa")


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_an_export_keeps_its_pooling(embedder, reranker, tmp_path, quantization):
    def embed(llm):
        return embeddings(llm, TEXTS, prompt_name="query")

    for model, ask in ((embedder, embed), (reranker, lambda llm: scores(llm, "aa", TEXTS))):
        source = Source.fetch(SourceOptions(model=str(model), quantization=quantization))
        export_model(source, tmp_path / model.name)
        exported = ask(LLM(tmp_path / model.name))
        assert np.array_equal(exported, ask(LLM(model, quantization=quantization)))
        assert_allclose(exported, ask(exact(model)), atol=0.03)


@pytest.mark.parametrize(
    "model",
    [
        MINILM,
        pytest.param(E5, marks=pytest.mark.slow),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.slow
        ),
    ],
)
def test_real_embedders(model):
    expected = their_embeddings(model, PROSE)
    assert_allclose(embeddings(exact(model), PROSE, truncate_prompt_tokens=-1), expected, atol=1e-5)
    ours = embeddings(LLM(model), PROSE, truncate_prompt_tokens=-1)
    assert (np.linalg.norm(ours - expected, axis=1) < 0.005 * np.linalg.norm(ours, axis=1)).all()


def test_a_real_reranker():
    expected = their_scores(MARCO, PROSE[0], PROSE)
    for llm, tolerance in ((exact(MARCO), 1e-4), (LLM(MARCO), 0.03)):
        ours = scores(llm, PROSE[0], PROSE, truncate_prompt_tokens=-1)
        assert_allclose(ours, expected, atol=tolerance)
