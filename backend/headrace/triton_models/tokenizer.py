"""The ensemble's first step: text or chat messages to token ids."""

import logging
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.errors import InvalidRequestError, bad_field, first_line
from headrace.text.chat import ChatTemplate
from headrace.triton_models.contract import INPUT_IDS, PROMPT_INPUTS
from headrace.triton_models.startup import load_tokenizer, loading
from headrace.triton_models.tensors import error_response, read_inputs

_log = logging.getLogger(__name__)


class TokenizerModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as parameters:
            self._tokenizer = load_tokenizer(args, parameters)
        self._template = ChatTemplate(self._tokenizer)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            token_ids = self._encode(read_inputs(request, PROMPT_INPUTS))
        except InvalidRequestError as error:
            return error_response("INVALID_ARG", str(error))
        except Exception as error:  # raised from here, its traceback would reach the client
            _log.exception("a prompt could not be encoded")
            return error_response("INTERNAL", first_line(error))
        tensor = pb_utils.Tensor(INPUT_IDS.name, np.array([token_ids], np.int32))
        return pb_utils.InferenceResponse([tensor])

    def _encode(self, inputs: dict[str, str]) -> list[int]:
        text, messages = inputs.get("text_input"), inputs.get("messages")
        if text and messages:
            raise InvalidRequestError("text_input and messages are both given; send only one")
        if messages:
            return self._template.encode(messages)
        if text is None and messages is None:
            raise InvalidRequestError("the request has no prompt; send text_input or messages")
        if not text:
            raise bad_field("messages" if text is None else "text_input", "", "not empty")
        return self._tokenizer.encode(text)
