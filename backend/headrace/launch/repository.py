"""Writes a Triton model repository from the declared tensors and options."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from headrace.options import SourceOptions
from headrace.triton_models import contract
from headrace.triton_models.contract import TensorSpec

ENSEMBLE, _TOKENIZER, _ENGINE, _DETOKENIZER = "ensemble", "tokenizer", "engine", "detokenizer"
_OUTPUTS = (contract.TEXT_OUTPUT, *contract.TOKEN_OUTPUTS)
# Triton answers a step that gets no input with a riddle. With the inputs that nearly every request
# has, the tokenizer gets to say that the prompt is missing.
_TOKENIZER_INPUTS = (
    *contract.PROMPT_INPUTS,
    *(spec for spec in contract.GENERATION_INPUTS if spec.name in ("max_tokens", "stream")),
)
_DECOUPLED = "model_transaction_policy { decoupled: true }"
_OPTIONS_NOTE = """\
# Options go here, or in HEADRACE_* variables, which these outrank. For example:
#   parameters { key: "model" value { string_value: "openai-community/gpt2" } }
#   parameters { key: "max_num_seqs" value { string_value: "32" } }"""


def repository_files(options: Mapping[str, str]) -> dict[str, str]:
    """Each file's path and content. `options` become the engine's parameters."""
    text_options = {contract.ENGINE_PARAMETER: _ENGINE}
    text_options |= {o.name: options[o.name] for o in SourceOptions.declared() if o.name in options}
    tokenizer = [
        _tensors("input", _TOKENIZER_INPUTS, optional=True),
        _tensors("output", [contract.INPUT_IDS]),
        _one_instance("KIND_CPU"),
        _parameters(text_options),
    ]
    engine_inputs = (contract.INPUT_IDS, *contract.GENERATION_INPUTS, contract.CANCEL_KEY)
    engine = [
        _DECOUPLED,
        _tensors("input", engine_inputs, optional=True),
        _tensors("output", (*contract.TOKEN_OUTPUTS, contract.RELAY)),
        "# One instance batches all requests, and places itself.\n" + _one_instance("KIND_MODEL"),
        _parameters(options) or _OPTIONS_NOTE,
    ]
    detokenizer = [
        _DECOUPLED,
        _tensors("input", [contract.RELAY]),
        _tensors("output", _OUTPUTS),
        "# A second instance or a batcher would shuffle tokens and hide cancels.\n"
        + _one_instance("KIND_CPU"),
        _parameters(text_options),
    ]
    return {
        **_python_model(_TOKENIZER, "tokenizer", tokenizer),
        **_python_model(_ENGINE, "engine", engine),
        **_python_model(_DETOKENIZER, "detokenizer", detokenizer),
        f"{ENSEMBLE}/config.pbtxt": _config('platform: "ensemble"', _ensemble()),
        # Triton wants a version folder, and git keeps no empty one.
        f"{ENSEMBLE}/1/.gitkeep": "",
    }


def write_repository(folder: Path, options: Mapping[str, str]) -> None:
    for name, content in repository_files(options).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")


def _python_model(name: str, module: str, sections: list[str]) -> dict[str, str]:
    model = f"{module.capitalize()}Model"
    return {
        f"{name}/config.pbtxt": _config('backend: "python"', sections),
        f"{name}/1/model.py": (
            f"from headrace.triton_models.{module} import {model}\n\nTritonPythonModel = {model}\n"
        ),
    }


def _config(kind: str, sections: list[str]) -> str:
    return "\n\n".join([f"{kind}\nmax_batch_size: 1", *sections]) + "\n"


def _ensemble() -> list[str]:
    steps = [
        _step(_TOKENIZER, _TOKENIZER_INPUTS, [contract.INPUT_IDS]),
        _step(_ENGINE, (contract.INPUT_IDS, *contract.GENERATION_INPUTS), [contract.RELAY]),
        _step(_DETOKENIZER, [contract.RELAY], _OUTPUTS),
    ]
    return [
        _tensors("input", (*contract.PROMPT_INPUTS, *contract.GENERATION_INPUTS), optional=True),
        _tensors("output", _OUTPUTS),
        "ensemble_scheduling {\n" + "".join(steps) + "}",
    ]


def _step(model: str, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> str:
    lines = [f'model_name: "{model}"', "model_version: -1"]
    for side, specs in (("input_map", inputs), ("output_map", outputs)):
        lines += [f'{side} {{ key: "{spec.name}" value: "{spec.name}" }}' for spec in specs]
    return "  step {\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"


def _tensors(side: str, specs: Iterable[TensorSpec], optional: bool = False) -> str:
    flag = " optional: true" if optional else ""
    lines = [
        f'  {{ name: "{spec.name}" data_type: TYPE_{spec.datatype} dims: {list(spec.dims)}{flag} }}'
        for spec in specs
    ]
    return f"{side} [\n" + ",\n".join(lines) + "\n]"


def _one_instance(kind: str) -> str:
    return f"instance_group [{{ count: 1 kind: {kind} }}]"


def _parameters(values: Mapping[str, str]) -> str:
    return "\n".join(
        f'parameters {{ key: "{name}" value {{ string_value: {_quoted(value)} }} }}'
        for name, value in values.items()
    )


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
