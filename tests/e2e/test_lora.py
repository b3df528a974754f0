"""Adapters through every route of a real server."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

from headrace import LLM, SamplingParams
from scripts.server import HEADRACE, Ports
from tests.e2e.conftest import served
from tests.support.checkpoints import edit_json
from tests.support.lora import random_adapter
from tests.support.stock_triton import stock_triton
from tests.support.triton import scalar

PROMPT, TOKENS = "count one two three four five six " * 4, 16
CHAT = [{"role": "user", "content": "count"}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def folders(talker, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    names = ("org/sql", "7", "allowed/first", "allowed/second")
    return root, {
        n: random_adapter(talker, root / n, seed, size=0.3) for seed, n in enumerate(names)
    }


@pytest.fixture(scope="module")
def texts(talker, folders):
    """What each adapter writes, by an engine of its own."""
    llm, names = LLM(talker, lora_modules=folders[1]), ["", *folders[1]]
    params = [SamplingParams(max_tokens=TOKENS, lora_name=name) for name in names]
    written = [result.text for result in llm.generate([PROMPT] * len(names), params)]
    assert len(set(written)) == len(names)
    return dict(zip(names, written, strict=True))


@pytest.fixture(scope="module")
def lora_server(talker, folders):
    root, adapters = folders
    flags = [f"--lora-modules=org/sql={adapters['org/sql']}", "--served-model-name=base"]
    flags += ["--lora-modules", json.dumps({"name": "7", "path": str(adapters["7"])})]
    flags += [f"--runtime-lora-dir={root / 'allowed'}", "--max-loras=2", "--kv-cache-tokens=4096"]
    with served(talker, *flags) as triton:
        yield triton


@pytest.fixture
def lora(lora_server):
    yield lora_server
    lora_server.assert_healthy()


def complete(server, model):
    return server.openai.completions.create(
        model=model, prompt=PROMPT, max_tokens=TOKENS, temperature=0
    )


def change(server, path, **body):
    with server.http("openai", path, body) as response:
        return response.status, response.read().decode()


def listed(server):
    return [model.id for model in server.openai.models.list()]


def test_the_openai_api_lists_adapters_and_picks_one_by_model(lora, texts):
    assert listed(lora) == ["base", "org/sql", "7"]
    assert lora.openai.models.retrieve("org/sql").parent == "base"
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: complete(lora, name), listed(lora)))
    assert [(each.model, each.choices[0].text) for each in answers] == [
        (name, texts.get(name, texts[""])) for name in listed(lora)
    ]
    for ask in (lambda: complete(lora, "org/sq"), lambda: lora.openai.models.retrieve("org/sq")):
        with pytest.raises(openai.NotFoundError, match=r"model is 'org/sq'.*'base'") as caught:
            ask()
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    assert lora.post("/tokenize", {"model": "org/sq", "prompt": "count"})[0] == 404
    assert lora.complete(model="7", lora_name="org/sql", prompt="count")[0] == 400


def test_chat_responses_and_messages_pick_one_too(lora):
    claude = anthropic.Anthropic(base_url=lora.openai_url.removesuffix("/v1"), api_key="-")

    def answers(model):
        asked = {"model": model, "extra_body": {"temperature": 0}}
        chat = lora.openai.chat.completions.create(messages=CHAT, max_tokens=16, **asked)
        response = lora.openai.responses.create(input=CHAT, max_output_tokens=16, **asked)
        message = claude.messages.create(messages=CHAT, max_tokens=16, **asked)
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    with claude:
        [adapted], [plain] = answers("7"), answers("base")
    assert adapted != plain


def test_each_triton_contract_picks_one_in_its_own_way(lora, texts):
    def text(model="ensemble", **body):
        return lora.generate(model, text_input=PROMPT, **body)["text_output"].removeprefix(PROMPT)

    assert text(max_tokens=TOKENS, lora_task_id=7) == texts["7"]
    assert text("ensemble_unary", max_tokens=TOKENS, lora_name="org/sql") == texts["org/sql"]
    assert text("tensorrt_llm", sampling_param_max_tokens=TOKENS, lora_task_id=7) == texts["7"]
    for name in ("7", "org/sql", None):
        settings = {"lora_name": name, "temperature": "0", "max_tokens": TOKENS}
        assert text("vllm_model", sampling_parameters=json.dumps(settings)) == texts[name or ""]
    assert lora.client.generate(PROMPT, max_tokens=TOKENS, lora_name="7").text == texts["7"]
    command = [HEADRACE, "generate", PROMPT, "--url", lora.url, f"--max-tokens={TOKENS}"]
    done = subprocess.run([*command, "--lora-name=7"], capture_output=True)
    assert done.stdout.decode() == texts["7"] + "\n"


def test_weights_in_a_request_are_refused_with_the_remedy(lora):
    remedy = "--lora-modules 7=PATH"
    for model in ("ensemble", "tensorrt_llm"):
        body = {"text_input": "count", "lora_task_id": 7, "lora_weights": [[0.5]]}
        status, message = lora.refusal(body, model=model)
        assert status == 400 and remedy in message
    [error] = lora.grpc_responses(
        text_input=scalar("count", object),
        lora_task_id=scalar(7, np.uint64),
        lora_weights=np.zeros((1, 2, 8), np.float16),
        lora_config=np.zeros((1, 2, 3), np.int32),
    )
    assert remedy in str(error)
    assert "lora_task_id is '8'" in lora.refusal({"text_input": "count", "lora_task_id": 8})[1]


def test_a_name_may_be_loaded_replaced_and_unloaded_while_it_serves(lora, folders, texts):
    def cached_and_text():
        answer = complete(lora, "mine")
        return answer.usage.prompt_tokens_details.cached_tokens > 0, answer.choices[0].text

    assert change(lora, LOAD, lora_name="mine", lora_path="first") == (
        200,
        "Success: LoRA adapter 'mine' added successfully.",
    )
    assert "mine" in listed(lora)
    assert [cached_and_text(), cached_and_text()] == [
        (hit, texts["allowed/first"]) for hit in (False, True)
    ]
    fields = {"lora_name": "mine", "max_tokens": 400, "ignore_eos": True}
    whole = lora.client.generate(PROMPT, **fields).token_ids
    with lora.client.stream(PROMPT, **fields) as stream:
        begun = next(pieces := iter(stream)).token_ids
        second = {"lora_name": "mine", "lora_path": str(folders[1]["allowed/second"])}
        status, answer = change(lora, LOAD, **second)
        assert status == 400 and "load_inplace" in answer
        assert change(lora, LOAD, **second, load_inplace=True)[0] == 200
        assert cached_and_text() == (False, texts["allowed/second"])
        assert change(lora, UNLOAD, lora_name="mine")[0] == 200
        assert begun + [token for piece in pieces for token in piece.token_ids] == whole
    assert "mine" not in listed(lora) and change(lora, UNLOAD, lora_name="mine")[0] == 404
    with pytest.raises(openai.NotFoundError):
        complete(lora, "mine")


def test_only_what_is_in_the_operators_folder_is_loaded(lora, folders):
    root, adapters = folders
    (root / "allowed/link").symlink_to(adapters["7"])
    linked = shutil.copytree(adapters["7"], root / "allowed/linked")
    (linked / "adapter_model.safetensors").unlink()
    (linked / "adapter_model.safetensors").symlink_to(adapters["7"] / "adapter_model.safetensors")
    for path in (str(adapters["7"]), "../7", "link", "linked", "owner/repo", "a\0b", "x" * 4000):
        status, answer = change(lora, LOAD, lora_name="other", lora_path=path)
        assert status == 400 and "within the server's --runtime-lora-dir" in answer
    edit_json(
        shutil.copytree(adapters["7"], root / "allowed/dora") / "adapter_config.json", use_dora=True
    )
    for name, path, message in [
        ("other", "dora", "DoRA is not supported"),
        ("other", ".", "has no adapter_config.json"),
        ("base", "first", "another name than the base model's"),
        ("a\nb", "first", "printable characters"),
    ]:
        status, answer = change(lora, LOAD, lora_name=name, lora_path=path)
        assert status == 400 and message in answer
    assert listed(lora) == ["base", "org/sql", "7"]


def test_without_that_folder_nothing_is_loaded_or_unloaded(script):
    for path, body in ((LOAD, {"lora_path": "."}), (UNLOAD, {})):
        status, answer = change(script, path, lora_name="mine", **body)
        assert status == 400 and "start it with --runtime-lora-dir" in answer


def test_a_hundred_adapters_serve_at_once_within_two_slots(lora, texts):
    sources = {f"n{number}": ("first", "second")[number % 2] for number in range(100)}
    before = lora.metric("lora_loads_total")
    for name, path in sources.items():
        assert change(lora, LOAD, lora_name=name, lora_path=path)[0] == 200
    with ThreadPoolExecutor(50) as pool:
        written = list(pool.map(lambda name: complete(lora, name).choices[0].text, sources))
    assert written == [texts[f"allowed/{path}"] for path in sources.values()]
    assert lora.metric("lora_loads_total") == before + 100
    assert {change(lora, UNLOAD, lora_name=name)[0] for name in sources} == {200}


def test_an_adapter_that_cannot_serve_is_one_line(talker, folders):
    def failure(*arguments):
        command = [HEADRACE, "serve", *arguments, *Ports.free().flags()]
        [line] = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
        return line

    adapter = folders[1]["7"]
    assert f"headrace serve {talker} --lora-modules NAME={adapter}" in failure(adapter)
    assert "the base model's name" in failure(talker, f"--lora-modules=ensemble={adapter}")
    assert "NAME=PATH" in failure(talker, f"--lora-modules={adapter}")


@pytest.mark.slow
def test_a_triton_of_ones_own_reads_multi_lora_json(talker, folders, texts, tmp_path):
    models = tmp_path / "models"
    subprocess.run([HEADRACE, "repository", talker, models, "--kv-cache-tokens=512"], check=True)
    shutil.copytree(folders[1]["7"], models / "vllm_model/1/beside")
    listing = {"sql": str(folders[1]["org/sql"]), "7": "beside"}
    (models / "vllm_model/1/multi_lora.json").write_text(json.dumps(listing))
    with stock_triton(models, tmp_path) as (triton, _):
        for name, text in (("sql", texts["org/sql"]), ("7", texts["7"])):
            settings = json.dumps({"lora_name": name, "temperature": 0, "max_tokens": TOKENS})
            answer = triton.generate("vllm_model", text_input=PROMPT, sampling_parameters=settings)
            assert answer["text_output"] == PROMPT + text
