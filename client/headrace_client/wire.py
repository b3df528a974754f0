"""Requests and responses as Triton's gRPC messages. Both clients share this."""

import difflib
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

DEFAULT_URL = "127.0.0.1:8001"
DEFAULT_MODEL = "ensemble"
CHANNEL_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
CONNECT_SECONDS = 10

Messages = Sequence[Mapping[str, Any]]
# A stream carries only an error's text, so the server puts the status there. The header
# `triton_grpc_error` would give the real one, but it can crash Triton 2.51.
_STATUS = re.compile(r"(?:in ensemble '[^']*', )?([A-Z_]+): (.*)", re.DOTALL)
_SENT_AS_JSON = ("messages", "logit_bias")


class ClientError(Exception):
    """A request failed. `status` is gRPC's name for why, such as INVALID_ARGUMENT."""

    def __init__(self, message: str, status: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Completion:
    """One sequence's whole output, or in a stream its next piece."""

    index: int
    text: str
    token_ids: list[int]
    # Empty unless `return_log_probs` was set.
    logprobs: list[float]
    # None until the sequence ends.
    finish_reason: str | None
    num_input_tokens: int
    # With `return_prompt_log_probs`, on the first piece of sequence 0.
    prompt_logprobs: list[float]


def failure(error: Any, url: str) -> ClientError:
    message, code = error.details(), error.code()
    if code == grpc.StatusCode.UNAVAILABLE and "connect" in message:
        message = f"no gRPC server answers at {url}; start one with `headrace serve`,"
        message += " and give its gRPC port, not its HTTP port"
    return ClientError(message, code.name)


def metadata_request(model: str) -> Any:
    return service_pb2.ModelMetadataRequest(name=model)


def infer_request(metadata: Any, prompt: str | None, fields: Mapping[str, Any]) -> Any:
    """Names and types come from the server's own metadata, so the client declares none."""
    declared = {tensor.name: tensor for tensor in metadata.inputs}
    request = service_pb2.ModelInferRequest(model_name=metadata.name)
    for name, value in {"text_input": prompt, **fields}.items():
        if value is None:
            continue
        if name not in declared:
            close = difflib.get_close_matches(name, declared, n=1, cutoff=0.5)
            hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(declared)}"
            raise ClientError(f"{metadata.name} has no input {name!r}; {hint}")
        datatype, takes_list = declared[name].datatype, declared[name].shape[-1] == -1
        if name in _SENT_AS_JSON and not isinstance(value, str):
            value = _json(name, value)
        values = list(value) if takes_list and isinstance(value, list | tuple) else [value]
        if values:
            request.inputs.add(name=name, datatype=datatype, shape=[1, len(values)])
            request.raw_input_contents.append(_serialized(name, datatype, values))
    # Each output costs the server time on every response, so only those of use are asked for.
    outputs = ["text_output", "output_ids", "finish_reason", "num_input_tokens"]
    if fields.get("return_log_probs"):
        outputs.append("output_log_probs")
    if fields.get("return_prompt_log_probs"):
        outputs.append("prompt_log_probs")
    if fields.get("num_return_sequences") not in (None, 1):
        outputs.append("sequence_index")
    for name in outputs:
        request.outputs.add(name=name)
    return request


def completions(response: Any) -> list[Completion]:
    if response.error_message:
        if known := _STATUS.fullmatch(response.error_message):
            raise ClientError(known[2], known[1])
        raise ClientError(response.error_message, "UNKNOWN")
    message = response.infer_response
    raw = dict(zip([out.name for out in message.outputs], message.raw_output_contents, strict=True))
    texts, reasons = (deserialize_bytes_tensor(raw[n]) for n in ("text_output", "finish_reason"))

    def rows(name: str, dtype: type, absent: bytes = b"") -> list[Any]:
        return list(np.frombuffer(raw.get(name, absent), dtype).reshape(len(texts), -1).tolist())

    token_ids = [[token for token in row if token >= 0] for row in rows("output_ids", np.int32)]
    logprobs = rows("output_log_probs", np.float32)
    prompt_logprobs = np.frombuffer(raw.get("prompt_log_probs", b""), np.float32).tolist()
    indices = rows("sequence_index", np.int32, absent=bytes(4))
    return [
        Completion(
            index=indices[row][0],
            text=texts[row].decode(),
            token_ids=ids,
            logprobs=logprobs[row][: len(ids)],
            finish_reason=reasons[row].decode() or None,
            num_input_tokens=int.from_bytes(raw["num_input_tokens"], "little"),
            prompt_logprobs=prompt_logprobs if row == 0 else [],
        )
        for row, ids in enumerate(token_ids)
    ]


def check_single(fields: Mapping[str, Any]) -> None:
    count = fields.get("num_return_sequences")
    if count not in (None, 1):
        raise ClientError(f"num_return_sequences is {count!r}; use generate_all to get several")


def _json(name: str, value: Any) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise ClientError(f"{name} must be JSON data: {error}") from None


def _serialized(name: str, datatype: str, values: list[Any]) -> bytes:
    dtype = np.dtype(triton_to_np_dtype(datatype))
    for value in values:
        if wanted := _mismatch(value, dtype):
            raise ClientError(f"{name} is {reprlib.repr(value)}; it must be {wanted}")
    if dtype.kind != "O":
        with np.errstate(over="ignore"):  # the server refuses the infinity by name
            return bytes(np.array(values, dtype).tobytes())
    # Broken text is sent as it is, and the server refuses it by name.
    raw = [v if isinstance(v, bytes) else v.encode("utf-8", "surrogatepass") for v in values]
    return bytes(serialize_byte_tensor(np.array(raw, dtype)).item())


def _mismatch(value: Any, dtype: np.dtype[Any]) -> str | None:
    """What the value should have been. numpy would round or wrap it without a word."""
    if dtype.kind == "O":
        return None if isinstance(value, str | bytes) else "text"
    if dtype.kind == "b":
        return None if isinstance(value, bool | np.bool_) else "true or false"
    if dtype.kind == "f":
        return None if isinstance(value, Real) else "a number"
    limits = np.iinfo(dtype)
    fits = isinstance(value, Integral) and limits.min <= int(value) <= limits.max
    return None if fits else f"a whole number from {limits.min} to {limits.max}"
