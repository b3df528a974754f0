"""/v1/completions."""

import json
from collections import defaultdict
from typing import Any, ClassVar

from headrace import request_limits
from headrace.errors import about
from headrace.gateway.apis.choices import ChoicesJob, finish_reason
from headrace.gateway.apis.logprobs import ForCompletion
from headrace.gateway.bodies import Count, GenerationBody, Json, TopCount
from headrace.gateway.errors import refusal
from headrace.gateway.output_formats import output_format_of
from headrace.triton_models.contracts.hints import HINTS, Hints
from headrace_client import Completion


class CompletionBody(GenerationBody):
    idle_values: ClassVar[Json] = GenerationBody.idle_values | {"suffix": ""}
    hints = ("request_id", "user")

    prompt: Any
    max_tokens: Count = 16
    best_of: int | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True


class CompletionJob(ChoicesJob):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body, output_format_of(body), {})
        if body.best_of not in (None, 1, body.n):
            raise refusal("best_of", body.best_of, "n or left out, since nothing else is supported")
        self._n, self._echo, self._has_logprobs = body.n, body.echo, body.logprobs is not None
        self._prompts = _prompts(body.prompt)
        if len(self._prompts) > 1:
            self._check_repeated_settings()
        are_texts = isinstance(self._prompts[0], str)
        # A whole text is echoed from here, to the letter; all else needs Triton's tokenizer.
        self._echoes_here = are_texts and body.truncate_prompt_tokens is None
        self._skips_special = body.skip_special_tokens is not False
        self.inputs |= {
            "text_input" if are_texts else "input_ids": self._prompts,
            "num_top_log_probs": body.logprobs,
            "return_prompt_log_probs": body.echo and self._has_logprobs,
            "exclude_input_in_output": self._echoes_here or not body.echo,
            "return_num_cached_tokens": True,
            HINTS: Hints(add_special_tokens=body.add_special_tokens).encode(),
        }
        self.field_names |= {"text_input": "prompt", "input_ids": "prompt"}
        self._logprobs: dict[int, ForCompletion] = {}
        # By prompt. Only sequence 0 brings them, so the pieces of others may have to wait.
        self._prompt_rankings: dict[int, list[list[Json]]] = {}
        self._waiting: dict[int, list[Completion]] = defaultdict(list)

    def choice(self, result: Completion) -> Json:
        [choice] = self.deltas(result)
        return choice

    def deltas(self, piece: Completion) -> list[Json]:
        prompt = piece.batch_index
        if piece.index == 0 or not self.inputs["return_prompt_log_probs"]:
            self._prompt_rankings.setdefault(prompt, piece.prompt_top_logprobs)
        self._waiting[prompt].append(piece)
        if prompt not in self._prompt_rankings:
            return []
        return [self._delta(each) for each in self._waiting.pop(prompt)]

    def _check_repeated_settings(self) -> None:
        """Triton would refuse them too, but only once we had made a copy for each prompt."""
        for name, value in self.inputs.items():
            field, count = self.field_names.get(name, name), len(self._prompts)
            size = len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            with about(field):
                request_limits.check_setting(field, size * count, count)

    def _delta(self, piece: Completion) -> Json:
        index, prompt = piece.batch_index * self._n + piece.index, self._prompts[piece.batch_index]
        echoes = self._echo and index not in self._logprobs
        counter = self._logprobs.get(index) or self._logprobs.setdefault(index, ForCompletion())
        text = prompt + piece.text if echoes and self._echoes_here else piece.text
        logprobs = None
        if self._has_logprobs:
            rankings = self._prompt_rankings[piece.batch_index]
            before = counter.of_prompt(rankings, text) if echoes else {}
            after = counter.of_output(piece.top_logprobs, self._skips_special)
            logprobs = {name: before.get(name, []) + column for name, column in after.items()}
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": finish_reason(piece),
        }


def _prompts(given: Any) -> list[Any]:
    prompts = [given] if isinstance(given, str) or _is_ids(given) else given
    if not isinstance(prompts, list) or not (
        prompts and (all(isinstance(each, str) for each in prompts) or all(map(_is_ids, prompts)))
    ):
        raise refusal("prompt", given, "text, token ids, or a list of either; and not empty")
    with about("prompt"):
        request_limits.PROMPTS.check("prompt", len(prompts))
        if not isinstance(prompts[0], str):
            longest = max(map(len, prompts))
            request_limits.PROMPT.check("the prompt", 4 * longest, "shorten it")
            request_limits.check_padded(len(prompts), longest)
    return prompts


def _is_ids(given: Any) -> bool:
    is_list = isinstance(given, list) and len(given) > 0
    return is_list and all(type(token) is int and token >= 0 for token in given)
