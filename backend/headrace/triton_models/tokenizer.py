"""The ensemble's first step: text or chat messages to token ids."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.errors import InvalidRequestError, bad_field, first_line
from headrace.text.chat import ChatTemplate
from headrace.triton_models.contract import INPUT_IDS, PADDING, TOKENIZER_INPUTS
from headrace.triton_models.shared_tokenizer import load_tokenizer
from headrace.triton_models.startup import loading
from headrace.triton_models.tensors import about_prompt, error_response, read_rows

_log = logging.getLogger(__name__)
_PROMPTS = ("text_input", "messages", "input_ids")


class TokenizerModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as parameters:
            self._tokenizer = load_tokenizer(args, parameters)
        self._template = ChatTemplate(self._tokenizer)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            rows, prompts = read_rows(request, TOKENIZER_INPUTS), []
            for index, row in enumerate(rows):
                with about_prompt(index, len(rows)):
                    prompts.append(self._encode(row))
        except InvalidRequestError as error:
            return error_response("INVALID_ARG", str(error))
        except Exception as error:  # raised from here, its traceback would reach the client
            _log.exception("a prompt could not be encoded")
            return error_response("INTERNAL", first_line(error))
        batch = np.full((len(prompts), max(map(len, prompts))), PADDING, np.int32)
        for index, prompt in enumerate(prompts):
            batch[index, : len(prompt)] = prompt
        return pb_utils.InferenceResponse([pb_utils.Tensor(INPUT_IDS.name, batch)])

    def _encode(self, inputs: dict[str, Any]) -> Sequence[int]:
        sent = [name for name in _PROMPTS if name in inputs]
        filled = [name for name in sent if inputs[name]]
        if not sent:
            raise InvalidRequestError("the request has no prompt; send text_input or messages")
        if not filled:
            raise bad_field(sent[0], [] if sent[0] == "input_ids" else "", "not empty")
        if len(filled) > 1:
            raise InvalidRequestError(f"{filled[0]} and {filled[1]} are both given; send only one")
        tools, variables = inputs.get("tools", ""), inputs.get("chat_template_kwargs", "")
        if filled == ["messages"]:
            return self._template.encode(inputs["messages"], tools, variables)
        if tools or variables:
            name = "tools" if tools else "chat_template_kwargs"
            raise InvalidRequestError(f"{name} is for the chat template; send messages with it")
        prompt = inputs[filled[0]]
        return self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
