import logging

from transformers import AutoConfig

from headrace import LLM
from scripts.generate import ROOT
from tests.support.checkpoints import SMOLLM


def test_the_formula_in_the_docs_gives_what_the_engine_logs(caplog):
    config, tokens = AutoConfig.from_pretrained(SMOLLM), 16 * 4096
    a_token = config.num_hidden_layers * config.num_key_value_heads * (4 * config.head_dim + 4)
    line = f"KV cache of {tokens} tokens ({tokens * a_token / 1e9:.2f} GB when full)"
    with caplog.at_level(logging.INFO, "headrace"):
        LLM(SMOLLM, kv_cache_dtype="int16", kv_cache_tokens=tokens)
    page = (ROOT / "docs" / "serving.md").read_text("utf-8")
    assert line in caplog.text and line in page and f"= {a_token:,} bytes" in page
