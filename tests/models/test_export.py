import json
import logging
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from headrace import LLM, ExportError, InvalidOptionError, ModelError, RaggedEngine, SamplingParams
from headrace.engine.export import export_model
from headrace.options import SourceOptions
from headrace.store import disk
from headrace.store.source import Source
from scripts.server import HEADRACE
from tests.support.checkpoints import (
    LLAMA_VARIANTS,
    MIXTURES,
    OTHER_BLOCKS,
    edit_json,
    tiny_cohere2,
    tiny_gemma3,
    tiny_gpt2,
    tiny_llama,
)
from tests.support.engines import random_prompt

FIXTURES = Path(__file__).parent.parent / "fixtures"


def output(folder):
    return LLM(folder).generate([random_prompt(50)], SamplingParams(max_tokens=20, logprobs=3))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def exported(tiny, tmp_path):
    export_model(Source.named(tiny), tmp_path / "export")
    return tmp_path / "export"


@pytest.mark.parametrize(
    "write",
    [tiny_llama, tiny_gpt2, tiny_gemma3, tiny_cohere2, *MIXTURES, *LLAMA_VARIANTS, *OTHER_BLOCKS],
)
def test_an_export_and_an_export_of_that_give_the_sources_bits(write, tmp_path):
    source = write(tmp_path / "source")
    expected = output(source)
    RaggedEngine(source).serialize(tmp_path / "first")
    shutil.rmtree(source)
    RaggedEngine(tmp_path / "first").serialize(tmp_path / "second")
    assert output(tmp_path / "first") == expected
    assert contents(tmp_path / "second") == contents(tmp_path / "first")
    assert {Path(name).suffix for name in contents(tmp_path / "first")} == {".json", ".safetensors"}


@pytest.mark.parametrize("kind", ["", "-gpt2-int4", "-phi3", "-mixtral"])
def test_an_export_that_the_release_wrote_still_opens(kind, caplog):
    """It stored the last two under the source's names, for transformers' modules."""
    caplog.set_level(logging.INFO)
    expected = json.loads((FIXTURES / f"export-format-1{kind}.json").read_text())
    params = SamplingParams(max_tokens=len(expected["token_ids"]), logprobs=0, ignore_eos=True)
    for dtype, tolerance in (("float32", 1e-3), ("auto", 0.02)):
        [result] = LLM(FIXTURES / f"export-format-1{kind}", dtype=dtype).generate(
            expected["prompt"], params
        )
        assert result.token_ids == expected["token_ids"]
        assert result.outputs[0].cumulative_logprob == pytest.approx(
            expected["logprob"], abs=tolerance
        )
    assert "runs on the tuned decoder" in caplog.text and "Warning" not in caplog.text


def test_the_releases_int8_weights_are_never_rounded_again(tmp_path):
    released = FIXTURES / "export-format-1-gpt2-int4"  # whose head is int8
    RaggedEngine(released, quantization="int4").serialize(tmp_path / "again")
    before, after = (
        {
            name: each
            for file in folder.glob("*.safetensors")
            for name, each in load_file(file).items()
        }
        for folder in (released, tmp_path / "again")
    )
    assert any(each.dtype == torch.int8 for each in before.values())
    assert before.keys() == after.keys() and all(before[name].equal(after[name]) for name in before)
    step = ([0], [[5, 6, 7]])
    assert RaggedEngine(tmp_path / "again").put(*step).equal(RaggedEngine(released).put(*step))


def flip_last_byte(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("fused-0001.safetensors", flip_last_byte, "0001.safetensors does not match its checksum"),
        ("fused-0001.safetensors", lambda file: os.truncate(file, 9), "has 9 bytes instead"),
        ("fused-0002.safetensors", Path.unlink, "0002.safetensors cannot be read"),
        ("config.json", flip_last_byte, "config.json does not match"),
        ("headrace.json", Path.unlink, "incomplete: it has no headrace.json"),
        ("headrace.json", lambda file: os.truncate(file, 30), "headrace.json cannot be read"),
        ("headrace.json", lambda file: edit_json(file, format_version=99), "format_version 99"),
    ],
)
def test_a_damaged_or_newer_export_is_refused_by_name(exported, name, harm, message):
    harm(exported / name)
    with pytest.raises(ModelError, match=message):
        LLM(exported)


def test_only_an_earlier_export_is_replaced(exported, tmp_path):
    other = tiny_gpt2(tmp_path / "other")
    export_model(Source.named(other), exported)
    assert output(exported) == output(other)
    (exported / "notes.txt").write_text("mine")
    for target in (exported, other):
        before = contents(target)
        with pytest.raises(ExportError, match="which no readable export lists"):
            export_model(Source.named(other), target)
        assert contents(target) == before


def test_the_targets_mode_and_a_file_that_arrives_meanwhile_are_kept(tiny, exported, monkeypatch):
    exported.chmod(0o700)
    export_model(Source.named(tiny), exported)
    assert {path.stat().st_mode & 0o077 for path in (exported, *exported.glob("fused*"))} == {0}
    monkeypatch.setattr(disk, "check_space", lambda *_: (exported / "notes.txt").touch())
    with pytest.raises(ExportError, match=r"holds 'notes\.txt'"):
        export_model(Source.named(tiny), exported)
    assert (exported / "notes.txt").exists()


def test_what_would_give_a_useless_export_is_refused_first(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ExportError, match="the current folder"):
        export_model(Source.named(tiny), Path())
    with pytest.raises(ModelError, match="has no tokenizer"):
        export_model(
            Source.fetch(SourceOptions(model=str(tiny), tokenizer=".")), tmp_path / "export"
        )
    with pytest.raises(InvalidOptionError, match=r"chat_template is '\{% if'"):
        Source.fetch(SourceOptions(model=str(tiny), chat_template="{% if"))
    assert not list(tmp_path.iterdir())


def test_space_is_checked_first_and_logged(tiny, exported, monkeypatch, caplog):
    with caplog.at_level(logging.INFO):
        export_model(Source.named(tiny), exported)
    assert "The export needs 0.3 MB" in caplog.text and "and leaves" in caplog.text
    full = shutil.disk_usage(exported)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(ExportError, match=r"needs 0.3 MB .* 0.0 MB is free"):
        export_model(Source.named(tiny), exported)
    assert output(exported) == output(tiny)


def test_a_write_that_fails_harms_no_earlier_export(exported, tmp_path):
    before, source = contents(exported), tiny_gpt2(tmp_path / "source")
    done = subprocess.run(
        [HEADRACE, "export", source, exported],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert done.returncode == 1 and done.stderr.startswith(f"headrace: cannot export to {exported}")
    assert contents(exported) == before
    assert {path.name for path in tmp_path.iterdir()} == {"export", "source"}


def test_a_kill_leaves_nothing_that_opens_and_the_next_export_clears_it(tiny, exported):
    before = contents(exported)
    code = (
        "import os, pathlib, sys; from headrace.store import manifest;"
        "from headrace.engine import export;"
        "manifest.manifest_for = lambda files: os.kill(os.getpid(), 9);"
        "export.export_model(export.Source.named(sys.argv[1]), pathlib.Path(sys.argv[2]))"
    )
    assert subprocess.run([sys.executable, "-c", code, tiny, exported]).returncode == -9
    [leftover] = set(exported.parent.iterdir()) - {exported}
    assert contents(exported) == before
    with pytest.raises(ModelError, match="incomplete"):
        LLM(leftover)
    export_model(Source.named(tiny), exported)
    assert not leftover.exists()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_loading_a_large_model_never_holds_its_weights_twice(tmp_path, model):
    export_model(Source.named(model), tmp_path / "export")
    weights = sum(file.stat().st_size for file in (tmp_path / "export").glob("*.safetensors"))
    code = (
        "import re, sys; from headrace import LLM, SamplingParams;"
        "peak = lambda: int(re.findall(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[0]);"
        "runtime = peak(); params = SamplingParams(max_tokens=8, logprobs=2);"
        "result = LLM(sys.argv[1]).generate('The capital of France is', params);"
        "print((peak() - runtime) * 1024, result)"
    )
    results = []
    for source in (model, tmp_path / "export"):
        printed = subprocess.check_output([sys.executable, "-c", code, source], text=True)
        peak, result = printed.split(" ", 1)
        print(f"{source}: {int(peak) / weights:.2f} times the weights")
        assert 0.75 * weights < int(peak) < 1.15 * weights
        results.append(result)
    assert results[0] == results[1] and "Paris" in results[0]
    shutil.rmtree(tmp_path / "export")
