"""Between Triton's tensors and plain values."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.errors import bad_field
from headrace.triton_models.contract import INPUT_IDS, TensorSpec
from headrace.triton_models.relay import ErrorCode, Opening, Part, Relay

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def read_inputs(request: Any, specs: Iterable[TensorSpec]) -> dict[str, Any]:
    """The inputs that were sent, each as a scalar or a list."""
    lists = {spec.name for spec in specs if spec.dims != (1,)}
    inputs = {}
    for tensor in request.inputs():
        name, array = tensor.name(), tensor.as_numpy().ravel()
        if array.dtype == object:
            values: Sequence[Any] = [_text(name, raw) for raw in array]
        else:
            # A view, since a million ids would take 36 MB as a list.
            values = array.data if name == INPUT_IDS.name else array.tolist()
        inputs[name] = values if name in lists else values[0]
    return inputs


def _text(name: str, raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise bad_field(name, raw, f"UTF-8, but byte {error.start} is not valid") from None


def string_tensor(name: str, value: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([[value]], dtype=object))


def error_response(code: ErrorCode, message: str) -> Any:
    # In the text too, since a gRPC stream carries no status and HTTP blurs it.
    status = "INVALID_ARGUMENT" if code == "INVALID_ARG" else code
    error = pb_utils.TritonError(f"{status}: {message}", getattr(pb_utils.TritonError, code))
    return pb_utils.InferenceResponse(error=error)


def send_parts(
    sender: Any,
    relay: Relay,
    wanted: Collection[str],
    opening: Opening | None,
    texts: Sequence[str] = (),
    *,
    closes: bool,
) -> None:
    """Sends a relay's content: in a stream one response a sequence, else one for them all.

    FINAL travels with the last data, since Triton drops a bare one for most gRPC clients.
    """
    responses = []
    if opening is not None and relay.parts:
        size = 1 if opening.stream else len(relay.parts)
        for first in range(0, len(relay.parts), size):
            group = slice(first, first + size)
            responses.append(
                _response(relay.parts[group], texts[group], opening.prompt_tokens, wanted)
            )
    if relay.error is not None:
        responses.append(error_response(*relay.error))
    for response in responses[:-1]:
        sender.send(response)
    sender.send(responses[-1] if responses else None, flags=FINAL if closes else 0)


def _response(
    parts: Sequence[Part], texts: Sequence[str], prompt_tokens: int, wanted: Collection[str]
) -> Any:
    makers: dict[str, Callable[[], Any]] = {
        "text_output": lambda: np.array([text.encode() for text in texts], dtype=object),
        "finish_reason": lambda: np.array(
            [part.finish_reason.encode() for part in parts], dtype=object
        ),
        "output_ids": lambda: _padded([part.token_ids for part in parts], -1, np.int32),
        "output_log_probs": lambda: _padded([part.logprobs for part in parts], 0, np.float32),
        "cum_log_probs": lambda: np.array(
            [[part.cumulative_logprob for part in parts]], np.float32
        ),
        "prompt_log_probs": lambda: np.array([parts[0].prompt_logprobs], np.float32),
        "num_input_tokens": lambda: np.array([[prompt_tokens]], np.int32),
        "num_output_tokens": lambda: np.array([[len(part.token_ids) for part in parts]], np.int32),
        "sequence_index": lambda: np.array([[part.index for part in parts]], np.int32),
    }
    # Triton 2.51 frees an output that nobody asked for without holding the GIL.
    tensors = [pb_utils.Tensor(name, make()) for name, make in makers.items() if name in wanted]
    return pb_utils.InferenceResponse(tensors)


def _padded(rows: list[list[Any]], padding: int, dtype: type) -> Any:
    width = max(map(len, rows))
    return np.array([[row + [padding] * (width - len(row)) for row in rows]], dtype)
