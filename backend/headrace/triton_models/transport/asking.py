"""Requests from one of our models to another."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.triton_models.contracts.tensors import CANCEL_KEY, RELAY, Arrays
from headrace.triton_models.transport.errors import Failure
from headrace.triton_models.workarounds import keep_for_a_while

_log = logging.getLogger(__name__)
# In microseconds, it still fits 64 bits.
_LONGEST_TIMEOUT = 2**40


def ask(
    model: str,
    inputs: Mapping[str, Any],
    wanted: list[str],
    timeout: float | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Iterator[Arrays]:
    """Each response's outputs. It must be read to its end."""
    tensors = [pb_utils.Tensor(name, array) for name, array in inputs.items()]
    request = pb_utils.InferenceRequest(
        model_name=model,
        inputs=tensors,
        requested_output_names=wanted,
        timeout=round(min(timeout or 0, _LONGEST_TIMEOUT) * 1e6),
        parameters=dict(parameters or {}),
    )
    answers, error = request.exec(decoupled=True), None
    try:
        for answer in answers:
            if answer.has_error():
                error = answer.error().message()
            elif answer.output_tensors():
                yield arrays_of(answer.output_tensors())
    finally:
        keep_for_a_while(answers)
    if error is not None:
        raise Failure.from_text(error)


def ask_to_cancel(engine: str, calls: Iterable[str]) -> None:
    """Stops the engine's work on those requests."""
    keys = np.array([[" ".join(calls).encode()]], object)
    try:
        list(ask(engine, {CANCEL_KEY.name: keys}, [RELAY.name]))
    except Failure as failure:
        _log.error("a cancel did not reach the engine: %s", failure.args[1])


def arrays_of(tensors: Sequence[Any]) -> Arrays:
    return {tensor.name(): tensor.as_numpy().copy() for tensor in tensors}
