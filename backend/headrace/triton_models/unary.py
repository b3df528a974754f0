"""The ensemble's three steps behind a model that is not decoupled, for /infer and unary gRPC.

An ensemble cannot do this: with one decoupled step it is decoupled itself. Each call gets a thread
that answers after `execute` has returned, so calls join the engine's batch as they come.
"""

import json
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.errors import InvalidRequestError, bad_field, first_line
from headrace.triton_models import contract
from headrace.triton_models.asking import Failure, arrays_of, ask, ask_to_cancel
from headrace.triton_models.contract import ACKNOWLEDGE, INPUT_IDS, PADDING, RELAY, Arrays
from headrace.triton_models.parameter_names import check_parameters
from headrace.triton_models.relay import ErrorCode, Relay
from headrace.triton_models.startup import loading, other_model
from headrace.triton_models.tensors import response, send

_log = logging.getLogger(__name__)


class UnaryModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as parameters:
            self._tokenizer = other_model(args, parameters, contract.TOKENIZER_PARAMETER)
            self._engine = other_model(args, parameters, contract.ENGINE_PARAMETER)
            self._detokenizer = other_model(args, parameters, contract.DETOKENIZER_PARAMETER)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = (
                request.get_response_sender(),
                arrays_of(request.inputs()),
                list(request.requested_output_names()),
                request.parameters(),
            )
            threading.Thread(target=self._answer, args=call, daemon=True).start()

    def _answer(self, sender: Any, inputs: Arrays, wanted: list[str], parameters: str) -> None:
        responses: list[Any] = []
        error: tuple[ErrorCode, str] | None = None
        try:
            check_parameters(json.loads(parameters or "{}"))
            if np.any(inputs.get("stream", False)):
                raise bad_field("stream", True, "false, since this model gives one response")
            relays = self._generate(sender, self._tokenized(inputs))
            each = [_only(ask(self._detokenizer, relay, wanted)) for relay in relays]
            responses.append(response(_joined(each), wanted))
        except InvalidRequestError as refusal:
            error = "INVALID_ARG", str(refusal)
        except Failure as failure:
            error = failure.args
        except Exception as fault:  # the call must end all the same
            _log.exception("a unary call failed")
            error = "INTERNAL", first_line(fault)
        send(sender, responses, error, closes=True)

    def _tokenized(self, inputs: Arrays) -> Arrays:
        prompt = _pick(inputs, contract.TOKENIZER_INPUTS)
        if not prompt:
            raise InvalidRequestError("the request has no prompt; send text_input or messages")
        token_ids = _only(ask(self._tokenizer, prompt, [INPUT_IDS.name]))
        return _pick(inputs, contract.GENERATION_INPUTS) | token_ids

    def _generate(self, sender: Any, inputs: Arrays) -> list[Arrays]:
        """Each prompt's last relay, in the batch's order."""
        # Until its first response, a call to another model holds one of Triton's 32 threads.
        inputs[ACKNOWLEDGE.name] = np.ones((len(inputs[INPUT_IDS.name]), 1), bool)
        finished, error = {}, None
        for arrays in ask(self._engine, inputs, [RELAY.name]):
            relay = Relay.decode(arrays[RELAY.name].item())
            error = error or relay.error
            if relay.opening is not None:
                finished[relay.opening.batch_index or 0] = arrays
            elif not relay.last and sender.is_cancelled():
                ask_to_cancel(self._engine, relay.key)
        if error is not None:
            raise Failure(*error)
        return [finished[index] for index in sorted(finished)]


def _only(answers: Iterator[Arrays]) -> Arrays:
    return next(iter(list(answers)), {})


def _pick(inputs: Arrays, specs: Sequence[contract.TensorSpec]) -> Arrays:
    return {spec.name: inputs[spec.name] for spec in specs if spec.name in inputs}


def _joined(answers: list[Arrays]) -> Arrays:
    """The prompts' outputs, one after another along the axis that counts sequences."""
    joined = {}
    for name in dict.fromkeys(name for answer in answers for name in answer):
        arrays = [answer[name] for answer in answers if name in answer]
        if name in ("output_ids", "output_log_probs", "prompt_log_probs"):
            width, fill = max(each.shape[-1] for each in arrays), PADDING * (name == "output_ids")
            arrays = [_widened(each, width, fill) for each in arrays]
        by_row = arrays[0].ndim == 1 or name == "prompt_log_probs"
        joined[name] = np.concatenate(arrays, axis=0 if by_row else 1)
    return joined


def _widened(array: Any, width: int, fill: int) -> Any:
    wide = np.full((*array.shape[:-1], width), fill, array.dtype)
    wide[..., : array.shape[-1]] = array
    return wide
