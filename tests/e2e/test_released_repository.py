"""A model repository that the release wrote."""

import shutil

import pytest

from scripts.generate import ROOT
from scripts.server import HEADRACE, launched
from tests.e2e.test_tool_calls import ask
from tests.support.stock_triton import stock_triton
from tests.support.tool_calls import calling_llama
from tests.support.triton import Triton


@pytest.mark.slow
def test_it_serves_every_contract_and_tool_calls(tmp_path, monkeypatch):
    models = shutil.copytree(ROOT / "tests/fixtures/repository-963c602", tmp_path / "models")
    monkeypatch.setenv("HEADRACE_MODEL", str(calling_llama(tmp_path / "model")))
    with (
        stock_triton(models, tmp_path) as (triton, _),
        launched([HEADRACE, "gateway", f"--url={triton.url}"], ["openai"]) as gateway,
    ):
        for model in ("ensemble", "ensemble_unary", "vllm_model"):
            assert "龜🫠" in triton.generate(model, text_input="wide", temperature=0)["text_output"]
        calls = [("weather", '{"city": "Zürich"}'), ("now", "{}")]
        assert ask(Triton(gateway.ports), "count") == ("Let me look.", calls, "tool_calls")
