"""Between Triton's tensors and plain values."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.errors import InvalidRequestError, bad_field
from headrace.triton_models.contract import (
    INPUT_IDS,
    PADDING,
    VLLM_PREFIX,
    TensorSpec,
)
from headrace.triton_models.relay import ErrorCode

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def read_rows(request: Any, specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    """For each prompt of the batch, the inputs that were sent, each as a scalar or a list."""
    lists = {spec.name for spec in specs if spec.dims != (1,)}
    arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    rows: list[dict[str, Any]] = [{} for _ in next(iter(arrays.values()), [()])]
    for index, row in enumerate(rows):
        with about_prompt(index, len(rows)):
            for name, array in arrays.items():
                values = _values(name, array[index], is_padded=len(rows) > 1)
                row[name] = values if name in lists else values[0]
    return rows


def _values(name: str, array: Any, is_padded: bool) -> Sequence[Any]:
    if array.dtype == object:
        return [_text(name, raw) for raw in array]
    if name != INPUT_IDS.name:
        return list(array.tolist())
    if is_padded:
        array = array[: np.flatnonzero(array != PADDING).max(initial=-1) + 1]
    return memoryview(array)  # a million ids would take 36 MB as a list


def _text(name: str, raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        wanted = f"UTF-8, but byte {error.start} is not valid"
        raise bad_field(name.removeprefix(VLLM_PREFIX), raw, wanted) from None


@contextmanager
def about_prompt(index: int, batch_size: int) -> Iterator[None]:
    """Makes a refusal say which prompt of a batch it means."""
    try:
        yield
    except InvalidRequestError as error:
        if batch_size == 1:
            raise
        raise InvalidRequestError(f"prompt {index}: {error}") from None


def string_tensor(name: str, value: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([[value]], dtype=object))


def error_response(code: ErrorCode, message: str) -> Any:
    # In the text too, since a gRPC stream carries no status and HTTP blurs it.
    status = "INVALID_ARGUMENT" if code == "INVALID_ARG" else code
    error = pb_utils.TritonError(f"{status}: {message}", getattr(pb_utils.TritonError, code))
    return pb_utils.InferenceResponse(error=error)


def response(arrays: Mapping[str, Any], wanted: Collection[str]) -> Any:
    # Triton 2.51 frees an output that nobody asked for without holding the GIL.
    tensors = [pb_utils.Tensor(name, array) for name, array in arrays.items() if name in wanted]
    return pb_utils.InferenceResponse(tensors)


def send(
    sender: Any, responses: list[Any], error: tuple[ErrorCode, str] | None, closes: bool
) -> None:
    """FINAL travels with the last data, since Triton drops a bare one for most gRPC clients."""
    if error is not None:
        responses = [*responses, error_response(*error)]
    for each in responses[:-1]:
        sender.send(each)
    if responses or closes:
        sender.send(responses[-1] if responses else None, flags=FINAL if closes else 0)
