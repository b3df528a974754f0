"""Writes a Triton model repository from the declared tensors and options."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from headrace import request_limits
from headrace.errors import InvalidOptionError, brief
from headrace.options import SourceOptions
from headrace.triton_models import contract
from headrace.triton_models.contract import TensorSpec

ENSEMBLE = "ensemble"
_INPUTS = (*contract.PROMPT_INPUTS, *contract.GENERATION_INPUTS)
_DECOUPLED = "model_transaction_policy { decoupled: true }"
_OPTIONS_NOTE = """\
# Options go here, or in HEADRACE_* variables, which these outrank. For example:
#   parameters { key: "model" value { string_value: "openai-community/gpt2" } }
#   parameters { key: "max_num_seqs" value { string_value: "32" } }"""


class Names(NamedTuple):
    """The Triton models that together serve one language model."""

    ensemble: str = ENSEMBLE
    unary: str = "ensemble_unary"
    vllm: str = "vllm_model"
    llmapi: str = "tensorrt_llm"
    tokenizer: str = "tokenizer"
    engine: str = "engine"
    detokenizer: str = "detokenizer"

    @classmethod
    def starting_with(cls, name: str) -> "Names":
        # It becomes a folder's name, a part of URLs and a string in the configurations.
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
            raise InvalidOptionError(
                f"--name is {brief(name)}; it must be up to 100 letters, digits, dots, dashes and"
                " underscores, and start with a letter or a digit"
            )
        return cls(name, *(f"{name}_{role}" for role in cls._fields[1:]))


USUAL_NAMES = Names()


def repository_files(
    options: Mapping[str, str], names: Names = USUAL_NAMES, most_queued: int = 0
) -> dict[str, str]:
    """Each file's path and content. `options` become the engine's parameters.

    `most_queued` bounds Triton's queues, on the terms that triton_models/waker.py gives.
    """
    text_options = {contract.ENGINE_PARAMETER: names.engine}
    text_options |= {o.name: options[o.name] for o in SourceOptions.declared() if o.name in options}
    tokenizer = [
        _tensors("input", contract.TOKENIZER_INPUTS, optional=True),
        _tensors("output", [contract.INPUT_IDS, contract.TOKENIZED]),
        _one_instance("KIND_CPU"),
        _batcher(most_queued),
        _parameters(text_options),
    ]
    engine = [
        _DECOUPLED,
        _tensors("input", contract.ENGINE_INPUTS, optional=True),
        _tensors("output", (*contract.TOKEN_OUTPUTS, contract.RELAY)),
        "# One instance batches all requests, and places itself.\n" + _one_instance("KIND_MODEL"),
        _parameters(options) or _OPTIONS_NOTE,
    ]
    others = [spec for each in contract.OTHER_CONTRACTS for spec in each.inside(each.outputs)]
    detokenizer = [
        _DECOUPLED,
        _tensors("input", [contract.RELAY]),
        _tensors("output", (*contract.OUTPUTS, *others)),
        "# A second instance or a batcher would shuffle tokens and hide cancels.\n"
        + _one_instance("KIND_CPU"),
        _parameters(text_options),
    ]
    steps = {
        contract.TOKENIZER_PARAMETER: names.tokenizer,
        contract.ENGINE_PARAMETER: names.engine,
        contract.DETOKENIZER_PARAMETER: names.detokenizer,
    }
    unary = [
        _tensors("input", _INPUTS, optional=True),
        _tensors("output", contract.OUTPUTS),
        _one_instance("KIND_CPU"),
        _batcher(most_queued),
        _parameters(steps),
    ]
    return {
        **_python_model(names.tokenizer, "tokenizer", tokenizer),
        **_python_model(names.engine, "engine", engine),
        **_python_model(names.detokenizer, "detokenizer", detokenizer),
        **_python_model(names.unary, "unary", unary),
        **_ensemble_model(names.ensemble, request_limits.PROMPTS.most, _ensemble(names)),
        **_ensemble_model(names.vllm, 0, _other_ensemble(names, contract.VLLM)),
        **_ensemble_model(names.llmapi, 0, _other_ensemble(names, contract.LLMAPI)),
    }


def write_repository(
    folder: Path, options: Mapping[str, str], names: Names = USUAL_NAMES, most_queued: int = 0
) -> None:
    for name, content in repository_files(options, names, most_queued).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")


def _python_model(name: str, module: str, sections: list[str]) -> dict[str, str]:
    model = f"{module.capitalize()}Model"
    return {
        f"{name}/config.pbtxt": _config('backend: "python"', request_limits.PROMPTS.most, sections),
        f"{name}/1/model.py": (
            f"from headrace.triton_models.{module} import {model}\n\nTritonPythonModel = {model}\n"
        ),
    }


def _ensemble_model(name: str, max_batch: int, sections: list[str]) -> dict[str, str]:
    return {
        f"{name}/config.pbtxt": _config('platform: "ensemble"', max_batch, sections),
        # Triton wants a version folder, and git keeps no empty one.
        f"{name}/1/.gitkeep": "",
    }


def _config(kind: str, max_batch: int, sections: list[str]) -> str:
    return "\n\n".join([f"{kind}\nmax_batch_size: {max_batch}", *sections]) + "\n"


def _ensemble(names: Names) -> list[str]:
    return [
        _tensors("input", _INPUTS, optional=True),
        _tensors("output", contract.OUTPUTS),
        _steps(
            names,
            _same(contract.TOKENIZER_INPUTS),
            _same(contract.GENERATION_INPUTS),
            _same(contract.OUTPUTS),
        ),
    ]


def _other_ensemble(names: Names, other: contract.Contract) -> list[str]:
    def renamed(specs: Iterable[TensorSpec]) -> dict[str, str]:
        return {other.prefix + spec.name: spec.name for spec in specs}

    prompt = contract.PLAIN_PROMPT
    return [
        _tensors("input", other.inputs, optional=True, but=prompt),
        _tensors("output", other.outputs),
        _steps(names, _same([prompt]), renamed(other.inputs), renamed(other.outputs)),
    ]


def _batcher(most_queued: int) -> str:
    bound = f" default_queue_policy {{ max_queue_size: {most_queued} }}" * bool(most_queued)
    return (
        "# Requests that have piled up come in together, which makes a flood cheaper to refuse.\n"
        f"dynamic_batching {{ preferred_batch_size: [64]{bound} }}"
    )


def _same(specs: Iterable[TensorSpec]) -> dict[str, str]:
    return {spec.name: spec.name for spec in specs}


def _steps(
    names: Names, prompt: dict[str, str], generation: dict[str, str], outputs: dict[str, str]
) -> str:
    """Each map goes from a step's name for a tensor to the ensemble's."""
    relay = _same([contract.RELAY])
    steps = [
        _step(names.tokenizer, prompt, _same([contract.TOKENIZED])),
        _step(names.engine, {contract.INPUT_IDS.name: contract.TOKENIZED.name} | generation, relay),
        _step(names.detokenizer, relay, outputs),
    ]
    return "ensemble_scheduling {\n" + "".join(steps) + "}"


def _step(model: str, inputs: dict[str, str], outputs: dict[str, str]) -> str:
    lines = [f'model_name: "{model}"', "model_version: -1"]
    for side, names in (("input_map", inputs), ("output_map", outputs)):
        lines += [f'{side} {{ key: "{key}" value: "{value}" }}' for key, value in names.items()]
    return "  step {\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"


def _tensors(
    side: str, specs: Iterable[TensorSpec], optional: bool = False, but: TensorSpec | None = None
) -> str:
    lines = [
        f'  {{ name: "{spec.name}" data_type: TYPE_{spec.datatype} dims: {list(spec.dims)}'
        + (" optional: true }" if optional and spec is not but else " }")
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
