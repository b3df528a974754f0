"""Models by hub id: what is fetched, and what is said when that cannot be."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from headrace.engine.export import export_model
from headrace.options import SourceOptions
from headrace.store.source import Source
from scripts.server import HEADRACE, Ports, launched
from tests.support.hub import TOKEN, commit_of
from tests.support.lora import random_adapter
from tests.support.quantized import GGUFS
from tests.support.triton import Triton
from tests.support.widened import widened


def headrace(hub, *arguments, **variables):
    """What it said on standard error if it failed, else None."""
    if arguments[0] == "serve":
        arguments += tuple(Ports.free().flags())
    done = subprocess.run(
        [HEADRACE, *arguments], capture_output=True, text=True, env=hub.variables | variables
    )
    return done.stderr if done.returncode else None


def test_a_revision_of_a_gated_model_serves_with_another_tokenizer_and_template(
    hub, tiny, scripted, tmp_path
):
    weights = shutil.copytree(scripted, tmp_path / "v2", ignore=shutil.ignore_patterns("tok*"))
    (weights / "onnx").mkdir()
    unneeded = {"pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "own.py"}
    for name in unneeded:
        (weights / name).write_text("not needed")
    hub.models = {"owner/gated": {"main": tiny, "v2": weights}, "owner/words": {"main": scripted}}
    assert "is gated; accept its terms" in headrace(hub, "serve", "owner/gated")
    assert "has no revision 'v3'" in headrace(hub, "serve", "owner/gated", "--revision=v3")
    assert "does not offer it" in headrace(hub, "serve", "owner/absent")

    flags = ["--revision=v2", "--tokenizer=owner/words", '--chat-template={{ "count" }}\n']
    command = [HEADRACE, "serve", "owner/gated", *flags]
    with launched(command, env=hub.variables | {"HF_TOKEN": TOKEN}) as server:
        answer = Triton(server.ports).generate(messages='[{"role": "user", "content": "x"}]')
    assert answer["text_output"] == " one two three four five six"
    assert "The download needs" in "".join(server.output)
    assert "model.safetensors" in hub.fetched and not hub.fetched & unneeded


@pytest.mark.slow
def test_a_gguf_file_and_an_adapter_serve_from_the_hub_and_then_offline(hub, tmp_path):
    (files := tmp_path / "files").mkdir()
    for kind, name in (("Q4_K_M", "mixed"), ("Q8_0", "qwen2")):
        shutil.copy(GGUFS[name], files / f"model-{kind}.gguf")
    adapter = random_adapter(widened(GGUFS["mixed"]), tmp_path / "adapter", size=0.3)
    hub.models = {"owner/files": {"main": files}, "owner/adapter": {"main": adapter}}
    assert "NAME:Q4_K_M" in headrace(hub, "serve", "owner/files")
    assert "it has model-Q4_K_M.gguf, model-Q8_0.gguf" in headrace(hub, "serve", "owner/files:Q2_K")
    assert "is a LoRA adapter" in headrace(hub, "serve", "owner/adapter")

    model, chat = "owner/files:Q4_K_M", [{"role": "user", "content": "race"}]
    command = [HEADRACE, "serve", model, "--lora-modules=mine=owner/adapter"]
    with launched(command, env=hub.variables) as server:
        triton, asked = Triton(server.ports), {"messages": chat, "max_tokens": 8, "temperature": 0}
        assert triton.prompt_of(messages=chat) == "<s><user> race<end><assistant>"
        answers = [triton.complete(model=name, **asked)[2] for name in (model, "mine")]
        assert [each["usage"]["completion_tokens"] for each in answers] == [8, 8]
        assert answers[0]["choices"] != answers[1]["choices"]
    assert {name for name in hub.fetched if name.endswith(".gguf")} == {"model-Q4_K_M.gguf"}
    for name in (model, "owner/files/model-Q4_K_M.gguf"):
        written = ["repository", name, tmp_path / name[-4:], command[-1]]
        assert headrace(hub, *written, HF_HUB_OFFLINE="1") is None


@pytest.mark.slow
def test_pickled_weights_and_exports_come_from_the_hub_and_then_work_offline(hub, tiny, tmp_path):
    pickled = shutil.copytree(tiny, tmp_path / "pickled", ignore=shutil.ignore_patterns("model.*"))
    torch.save(load_file(tiny / "model.safetensors"), pickled / "pytorch_model.bin")
    export_model(Source.named(tiny), tmp_path / "export")
    hub.models = {"owner/pickled": {"main": pickled}, "owner/export": {"main": tmp_path / "export"}}
    copy = tmp_path / "copy"
    assert "HF_HUB_OFFLINE" in headrace(hub, "export", "owner/pickled", copy, HF_HUB_OFFLINE="1")
    for model in hub.models:
        for offline in "01":
            assert headrace(hub, "export", model, copy, HF_HUB_OFFLINE=offline) is None
        assert (copy / "headrace.json").read_text() == (
            tmp_path / "export/headrace.json"
        ).read_text()


def printed(hub, *expressions, offline="0"):
    """The value or the error of each, in a process that has the hub's variables."""
    script = f"""
from huggingface_hub import hf_hub_download
from headrace.errors import ModelError
from headrace.store.hub import *

for expression in {expressions!r}:
    try:
        print(eval(expression))
    except ModelError as error:
        print(error)
"""
    variables = hub.variables | {"HF_HUB_OFFLINE": offline}
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=variables)
    return said.splitlines()


def test_a_template_for_tools_comes_with_the_model(hub, scripted, tmp_path):
    templates = shutil.copytree(scripted, tmp_path / "model") / "additional_chat_templates"
    templates.mkdir()
    (templates / "tool_use.jinja").write_text("{{ tools }}")
    hub.models = {"owner/model": {"main": templates.parent}}
    asked = "(fetch_description('owner/model') / 'additional_chat_templates/tool_use.jinja')"
    assert printed(hub, asked + ".read_text()") == ["{{ tools }}"]


def test_a_mirror_that_names_a_commit_it_cannot_list_serves(hub, tiny, scripted, tmp_path):
    words = shutil.copytree(scripted, tmp_path / "words", ignore=shutil.ignore_patterns("config.*"))
    hub.models = {"owner/model": {"main": tiny, "v2": scripted}, "owner/words": {"main": words}}
    hub.unlisted_commit = "5" * 40
    asked = (
        "fetch_weights('owner/model', fetch_description('owner/model'))[0].parent.name",
        "fetch_weights('owner/model', fetch_description('owner/model', 'v2'))[0].parent.name",
        "fetch_tokenizer('owner/words').name",
    )
    absent = "fetch_description('owner/model', 'v3')"
    for offline in "001":  # the first download, a start with the files cached, and no network
        *found, no_branch = printed(hub, *asked, absent, offline=offline)
        assert found == [*map(commit_of, (tiny, scripted, words))]
        assert ("not all in the cache" if offline == "1" else "has no revision 'v3'") in no_branch


@pytest.mark.slow
def test_such_a_mirror_serves_a_lone_tokenizer_file_and_says_what_is_wrong(hub, scripted, tmp_path):
    (tmp_path / "words").mkdir()
    shutil.copy(scripted / "tokenizer.json", tmp_path / "words")
    hub.models = {"owner/words": {"main": tmp_path / "words"}}
    hub.models |= {"owner/gated": {"main": scripted}, "owner/down": {"main": scripted}}
    hub.unlisted_commit, hub.failing = "5" * 40, {"/down/resolve/": 503}
    words, gated, down = printed(hub, *(f"fetch_tokenizer({name!r}).name" for name in hub.models))
    assert words == commit_of(tmp_path / "words")
    assert "is gated; accept its terms" in gated and "cannot be reached" in down


@pytest.mark.slow
@pytest.mark.parametrize(("unlisted", "failing"), [(None, "/api/"), ("5" * 40, "/resolve/")])
def test_a_cached_model_starts_while_the_hub_is_half_down(hub, tiny, scripted, unlisted, failing):
    hub.models, hub.unlisted_commit = {"owner/model": {"main": tiny}}, unlisted
    asked = "fetch_weights('owner/model', fetch_description('owner/model'))[0].parent.name"
    assert printed(hub, asked) == [commit_of(tiny)]
    hub.models, hub.failing = {"owner/model": {"main": scripted, "old": tiny}}, {failing: 503}
    assert printed(hub, asked) == [commit_of(tiny)]
    hub.failing = {}
    for offline in "01":
        assert printed(hub, asked, offline=offline) == [commit_of(scripted)]


def test_a_cached_commit_is_opened_without_asking_the_hub(hub, tiny):
    hub.models = {"owner/model": {"main": tiny}}
    asked = f"fetch_description('owner/model', {commit_of(tiny)!r}).name"
    assert printed(hub, asked) == [commit_of(tiny)]
    hub.asked.clear()
    assert printed(hub, asked) == [commit_of(tiny)]
    assert not [path for path in hub.asked if "owner/model" in path]


def test_a_model_of_which_another_program_fetched_a_part_is_made_whole(hub, scripted):
    hub.models, hub.unlisted_commit = {"owner/model": {"main": scripted}}, "5" * 40
    *_, weights = printed(
        hub,
        "hf_hub_download('owner/model', 'config.json', revision='5' * 40)",
        "fetch_weights('owner/model', fetch_description('owner/model'))[0].name",
    )
    assert weights == "model.safetensors"
    assert hub.fetched == {file.name for file in scripted.iterdir()}


def test_so_is_a_pinned_commit(hub, scripted):
    hub.models, commit = {"owner/model": {"main": scripted}}, commit_of(scripted)
    printed(
        hub,
        f"hf_hub_download('owner/model', 'config.json', revision={commit!r})",
        f"fetch_description('owner/model', {commit!r})",
    )
    assert hub.fetched == {file.name for file in scripted.iterdir()} - {"model.safetensors"}


def test_a_download_cut_short_is_not_taken_for_the_model_offline(hub, scripted):
    hub.models, hub.failing = {"owner/model": {"main": scripted}}, {"tokenizer_config.json": 403}
    asked = [f"fetch_description('owner/model', {at!r}).name" for at in (None, commit_of(scripted))]
    assert ["does not offer it" in line for line in printed(hub, *asked)] == [True] * 2
    assert "tokenizer.json" in hub.fetched
    assert ["not all in the cache" in x for x in printed(hub, *asked, offline="1")] == [True] * 2
    hub.failing = {}
    assert printed(hub, *asked) == [commit_of(scripted)] * 2


def test_a_repository_of_another_format_or_without_main_is_refused(hub, tiny, tmp_path):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "model.gguf").write_text("gigabytes")
    hub.models = {"owner/gguf": {"main": tmp_path / "gguf"}, "owner/branched": {"v2": tiny}}
    gguf, branched = printed(hub, *(f"fetch_description({model!r})" for model in hub.models))
    assert "has no config.json" in gguf and "has no revision 'main'" in branched
    assert not hub.fetched


def test_a_model_that_cannot_run_is_refused_before_its_weights_download(hub, tmp_path):
    transformers.Gemma2Config().save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_text("gigabytes")
    hub.models = {"owner/capped": {"main": tmp_path / "model"}}
    [line] = headrace(hub, "serve", "owner/capped").splitlines()
    assert "'gemma2') has a soft cap" in line and hub.fetched == {"config.json"}


def test_so_is_a_length_that_a_fallback_model_cannot_have(hub, tmp_path):
    config = transformers.OlmoConfig(num_hidden_layers=1, max_position_embeddings=64)
    config.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_text("gigabytes")
    hub.models = {"owner/short": {"main": tmp_path / "model"}}
    refusal = headrace(hub, "serve", "owner/short", "--max-model-len=65")
    assert "for 64 positions only" in refusal and hub.fetched == {"config.json"}


def test_an_export_with_code_of_its_own_is_whole_though_that_is_not_trusted(hub, tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "model") / "own.py").write_text("raise SystemExit")
    trusted = SourceOptions(model=str(tmp_path / "model"), trust_remote_code=True)
    export_model(Source.fetch(trusted), tmp_path / "export")
    hub.models = {"owner/export": {"main": tmp_path / "export"}}
    assert headrace(hub, "export", "owner/export", tmp_path / "copy") is None
    assert "own.py" in hub.fetched
