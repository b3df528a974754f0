"""Every option, declared once.

The command-line flag, the `config.pbtxt` parameter, the `HEADRACE_*` variable, the Python keyword
and the table in the docs all come from these fields.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from headrace.errors import InvalidOptionError, InvalidRequestError, brief, did_you_mean
from headrace.validation import FLAG, SHARE, Rule, one_of, whole

_TEXT = Rule(str, "text that is not empty", min_length=1)
_Self = TypeVar("_Self", bound="Options")


@dataclass(frozen=True)
class Option:
    name: str
    kind: type
    rule: Rule
    default: Any
    help: str
    # What the default means, where it is worked out at start-up.
    automatic: str | None = None
    choices: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "HEADRACE_" + self.name.upper()

    @property
    def shown_default(self) -> str:
        if self.automatic:
            return self.automatic
        return str(self.default).lower() if self.kind is bool else str(self.default)

    def checked(self, value: object, source: str, from_text: bool = False) -> Any:
        try:
            return None if value is None and self.automatic else self.rule(source, value, from_text)
        except InvalidRequestError as error:
            raise InvalidOptionError(str(error)) from None


def _option(
    kind: type, default: Any, help: str, bounds: tuple[int, int] = (1, 2**30 - 1), **details: Any
) -> Any:
    rules = {int: whole(*bounds), float: SHARE, bool: FLAG, str: _TEXT}
    rule = one_of(*details["choices"]) if "choices" in details else rules[kind]
    metadata = {"kind": kind, "rule": rule, "help": help, **details}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    def __post_init__(self) -> None:
        for option in self.declared():
            object.__setattr__(
                self, option.name, option.checked(getattr(self, option.name), option.name)
            )

    @classmethod
    def declared(cls) -> list[Option]:
        fields = dataclasses.fields(cls)
        return [Option(field.name, default=field.default, **field.metadata) for field in fields]

    @classmethod
    def resolve(cls: type[_Self], given: Mapping[str, Any]) -> _Self:
        """Takes each option from `given`, else its `HEADRACE_*` variable, else its default."""
        values = {
            cls._named(name).name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in given.items()
        }
        for option in cls.declared():
            if values.get(option.name) is None:
                text = os.environ.get(option.variable)
                values[option.name] = (
                    option.checked(text, option.variable, True) if text else option.default
                )
        return cls(**values)

    @classmethod
    def from_parameters(cls: type[_Self], parameters: Mapping[str, str]) -> _Self:
        """Like `resolve`, for the text of `config.pbtxt` parameters. An empty one is unset."""
        given = {}
        for name, text in parameters.items():
            option = cls._named(name)
            given[name] = option.checked(text, f"the parameter {name}", True) if text else None
        return cls.resolve(given)

    def to_parameters(self) -> dict[str, str]:
        values = dataclasses.asdict(self)
        return {name: str(value) for name, value in values.items() if value is not None}

    @classmethod
    def _named(cls, name: str) -> Option:
        options = {option.name: option for option in cls.declared()}
        if name not in options:
            hint = did_you_mean(name, options) or "use one of " + ", ".join(options)
            raise InvalidOptionError(f"there is no option {brief(name)}; {hint}")
        return options[name]


@dataclass(frozen=True)
class SourceOptions(Options):
    """Which model, with which tokenizer. An export holds the outcome of these."""

    model: str = _option(
        str, "HuggingFaceTB/SmolLM2-360M-Instruct", "A Hugging Face hub id, or a folder."
    )
    revision: str | None = _option(
        str, None, "The branch, tag or commit of a model on the hub.", automatic="main"
    )
    tokenizer: str | None = _option(
        str, None, "A hub id or a folder to take the tokenizer from.", automatic="the model's"
    )
    chat_template: str | None = _option(
        str, None, "A Jinja file, or the template itself.", automatic="the tokenizer's"
    )
    trust_remote_code: bool = _option(
        bool, False, "Run the Python code that comes with a model or a tokenizer."
    )
    quantization: str = _option(
        str,
        "none",
        "Round the weights to integers as they load. An export keeps what it was made with.",
        choices=("none", "int8", "int4"),
    )


@dataclass(frozen=True)
class EngineOptions(SourceOptions):
    device: str = _option(
        str,
        "auto",
        "Where the model runs; auto takes a GPU if torch sees one.",
        choices=("auto", "cpu", "cuda"),
    )
    dtype: str = _option(
        str,
        "auto",
        "Type of the weights, activations and KV cache on a GPU; auto is float16 for a float16"
        " checkpoint, else bfloat16. A CPU computes in float32, except that with bfloat16 one that"
        " has AVX512-BF16 multiplies bfloat16 weights in that type.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    gpu_memory_utilization: float = _option(
        float, 0.9, "Share of a GPU's memory to take; what a step leaves of it is KV cache."
    )
    enforce_eager: bool = _option(bool, False, "Launch a GPU's kernels one by one, with no graphs.")
    max_model_len: int | None = _option(
        int,
        None,
        "Most tokens in a sequence, prompt and output together.",
        automatic="the model's context length",
        bounds=(2, 2**30 - 1),
    )
    context_overflow: str = _option(
        str,
        "error",
        "What happens past max_model_len, unless a request says; roll keeps the first 4 tokens"
        " and the newest, and goes on.",
        choices=("error", "roll"),
    )
    max_num_seqs: int | None = _option(
        int,
        None,
        "Most sequences that run at once; others wait.",
        automatic="128 on a CPU, 256 on a GPU",
        bounds=(1, 65536),
    )
    max_num_batched_tokens: int | None = _option(
        int,
        None,
        "Most tokens in one step. A lower value keeps inter-token latency down during prefill.",
        automatic="512 on a CPU, 8192 on a GPU",
        bounds=(1, 2**20),
    )
    kv_cache_tokens: int | None = _option(
        int,
        None,
        "Tokens that the KV cache holds for all sequences, rounded up to blocks of 16.",
        automatic="half of the free memory, within the container's limit; on a GPU, see"
        " gpu_memory_utilization",
    )
    enable_prefix_caching: bool = _option(
        bool, True, "Reuse the cached start of a prompt across requests."
    )
    num_threads: int | None = _option(
        int,
        None,
        "Threads for the CPU kernels.",
        automatic="the cores that affinity and the container's quota allow",
        bounds=(1, 1024),
    )
    cpu_isa: str = _option(
        str,
        "auto",
        "Instruction set of the CPU kernels; auto takes the fastest that runs here.",
        choices=("auto", "avx512_vnni", "avx512", "avx2", "portable"),
    )
    tensor_parallel_size: int = _option(
        int, 1, "Ranks to share the model among: GPUs, or processes on CPUs.", bounds=(1, 1024)
    )
    nnodes: int = _option(
        int, 1, "Hosts that those ranks are on, as many on each.", bounds=(1, 1024)
    )
    master_addr: str = _option(str, "127.0.0.1", "Address on which rank 0 listens for the others.")
    master_port: int | None = _option(
        int,
        None,
        "Port on which rank 0 listens for the others.",
        automatic="29501 for several hosts, else any free one",
        bounds=(1, 65535),
    )
    speculative: str | None = _option(
        str,
        None,
        "Speculative decoding, which does not change the output. Give ngram to look drafts up in"
        " the prompt, or a smaller model with the same vocabulary.",
        automatic="off",
    )
    target_itl_ms: int | None = _option(
        int,
        None,
        "Target inter-token latency. Prefill is slowed so that running requests keep it.",
        automatic="none",
    )
    max_queued_requests: int = _option(
        int,
        1024,
        "Most sequences that wait for their turn; a request beyond that is refused at once.",
        bounds=(0, 2**30 - 1),
    )
    request_timeout: int = _option(
        int,
        3600,
        "Seconds after which a request is ended, if its own timeout is not sooner; 0 is never.",
        bounds=(0, 2**30 - 1),
    )
    stall_timeout: int | None = _option(
        int,
        None,
        "Seconds without progress after which a step counts as stuck, and the engine as failed.",
        automatic="7 on a CPU, 30 on a GPU",
    )
    enable_log_requests: bool = _option(bool, False, "Log the start of each prompt.")
    stream_delay_ms: int = _option(
        int,
        50,
        "Longest that a streamed token waits to share a response with the next ones."
        " The first and the last never wait.",
        bounds=(0, 1000),
    )
    echo_prompt: bool = _option(
        bool,
        False,
        "Start the ensemble's text with the prompt, as TensorRT-LLM does, unless a request says.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensor_parallel_size % self.nnodes:
            raise InvalidOptionError(
                f"nnodes is {self.nnodes}; it must divide tensor_parallel_size, which is"
                f" {self.tensor_parallel_size}"
            )

    @property
    def ranks_a_host(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    def of_draft_model(self) -> "EngineOptions | None":
        if self.speculative is None or self.speculative == "ngram":
            return None
        own: dict[str, Any] = dict.fromkeys(
            ("revision", "tokenizer", "chat_template", "speculative")
        )
        # It is small, so rank 0 runs it alone.
        own |= {"context_overflow": "error", "tensor_parallel_size": 1, "nnodes": 1}
        return dataclasses.replace(self, model=self.speculative, **own)


@dataclass(frozen=True)
class RaggedOptions(EngineOptions):
    max_tracked_sequences: int = _option(
        int, 2048, "Most sequences that a RaggedEngine holds at once.", bounds=(1, 65536)
    )
    ntk_length: int | None = _option(
        int,
        None,
        "For a model with dynamic NTK, the length that fixes every sequence's rotation.",
        automatic="the model's trained length",
    )


@dataclass(frozen=True)
class ServerOptions(Options):
    host: str = _option(str, "127.0.0.1", "Address to listen on.")
    http_port: int = _option(
        int, 8000, "Port for HTTP: Triton's routes and the OpenAI API.", bounds=(1, 65535)
    )
    grpc_port: int = _option(int, 8001, "Port for gRPC.", bounds=(1, 65535))
    metrics_port: int = _option(int, 8002, "Port for Prometheus metrics.", bounds=(1, 65535))
    openai_port: int | None = _option(
        int,
        None,
        "A port for the OpenAI API alone; 0 is none.",
        automatic="9000",
        bounds=(0, 65535),
    )
    served_model_name: str | None = _option(
        str,
        None,
        "The model's name in the OpenAI API.",
        automatic="the model as it was given, or in a lone gateway the ensemble's name",
    )
    api_key: str | None = _option(
        str, None, "A key that every request must bring, on every port.", automatic="none"
    )
    drain_seconds: int = _option(
        int, 25, "Time that open requests get to finish after SIGTERM.", bounds=(0, 2**30 - 1)
    )
    max_restarts: int = _option(
        int,
        3,
        "Restarts of a failed Triton before giving up. Five minutes of service reset the count.",
        bounds=(0, 2**30 - 1),
    )
    verbose: bool = _option(bool, False, "Show Triton's own log.")

    def __post_init__(self) -> None:
        super().__post_init__()
        # It travels in headers. The message leaves it out, since it is a secret.
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InvalidOptionError("api_key must be printable ASCII, with no spaces")
