"""Models by hub id: what is fetched, and what is said when that cannot be."""

import shutil
import subprocess
import sys

import torch
import transformers
from safetensors.torch import load_file

from benchmarks.server import HEADRACE, Ports, launched
from headrace.engine.export import export_model
from headrace.options import SourceOptions
from headrace.source import Source
from tests.support.hub import TOKEN, commit_of
from tests.support.triton import Triton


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
    hub.models["owner/branched"] = {"v2": weights}
    assert "has no revision 'main'" in headrace(hub, "serve", "owner/branched")

    flags = ["--revision=v2", "--tokenizer=owner/words", '--chat-template={{ "count" }}\n']
    command = [HEADRACE, "serve", "owner/gated", *flags]
    with launched(command, env=hub.variables | {"HF_TOKEN": TOKEN}) as server:
        answer = Triton(server.ports).generate(messages='[{"role": "user", "content": "x"}]')
    assert answer["text_output"] == " one two three four five six"
    assert "The download needs" in "".join(server.output)
    assert "model.safetensors" in hub.fetched and not hub.fetched & unneeded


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


def test_a_mirror_that_names_a_commit_it_lacks_gives_the_one_it_holds(
    hub, tiny, scripted, tmp_path
):
    words = shutil.copytree(scripted, tmp_path / "words", ignore=shutil.ignore_patterns("config.*"))
    hub.models = {"owner/model": {"main": tiny, "v2": scripted}, "owner/words": {"main": words}}
    hub.stale_commit = "5" * 40
    script = """
from headrace import hub
from headrace.errors import ModelError

for revision in (None, "v2", "v3", "5" * 40):
    try:
        folder = hub.fetch_description("owner/model", revision)
        print(hub.fetch_weights("owner/model", folder)[0].parent.name)
    except ModelError:
        print("refused")
print(hub.fetch_tokenizer("owner/words").name)
"""
    expected = [commit_of(tiny), commit_of(scripted), "refused", "refused", commit_of(words)]
    for offline in "001":  # the first download, a start with the files cached, and no network
        variables = hub.variables | {"HF_HUB_OFFLINE": offline}
        said = subprocess.check_output([sys.executable, "-c", script], text=True, env=variables)
        assert said.split() == expected


def test_a_model_that_cannot_run_is_refused_before_its_weights_download(hub, tmp_path):
    transformers.Gemma2Config().save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_text("gigabytes")
    hub.models = {"owner/capped": {"main": tmp_path / "model"}}
    [line] = headrace(hub, "serve", "owner/capped").splitlines()
    assert "'gemma2') has a soft cap" in line and hub.fetched == {"config.json"}


def test_an_export_with_code_of_its_own_is_whole_though_that_is_not_trusted(hub, tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "model") / "own.py").write_text("raise SystemExit")
    trusted = SourceOptions(model=str(tmp_path / "model"), trust_remote_code=True)
    export_model(Source.fetch(trusted), tmp_path / "export")
    hub.models = {"owner/export": {"main": tmp_path / "export"}}
    assert headrace(hub, "export", "owner/export", tmp_path / "copy") is None
    assert "own.py" in hub.fetched
