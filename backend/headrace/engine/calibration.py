"""The text that a calibrated export is fitted on. The model writes it itself."""

import json
import logging
from contextlib import suppress
from dataclasses import replace

from headrace.engine.llm import LLM
from headrace.errors import InvalidRequestError
from headrace.sampling_params import SamplingParams
from headrace.store.source import Source
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_TEXTS, _TOKENS, _LONGEST_PROMPT = 16, 256, 512
# A sequence's first token makes outliers that all later ones depend on. So that the fit sees many
# first tokens, pieces of the texts are sequences too.
_PIECE_TOKENS, _PIECE_EVERY = 8, 16
# They only set the model off in several directions.
_OPENINGS = ("The", "import", "Once", "Abstract:", "Let x", '{"', "Die", "今天", "How to", "Dear")
_QUESTIONS = (
    "Explain how a bridge carries its load.",
    "Write a function that merges two sorted lists, and test it.",
    "Tell a story about a night train.",
    "What is 17% of 240? Show your steps.",
    "Plan three days in a city of your choice.",
    "Escribe una receta.",
)


def written_texts(source: Source, length: int) -> list[list[int]]:
    """`length` is the most tokens that the model takes."""
    tokens = min(_TOKENS, length // 2)
    _log.info("Calibrating: the model writes %d tokens", _TEXTS * tokens)
    options = source.options.model_dump() | {"quantization": "int8", "device": "cpu"}
    llm = LLM(**options, kv_cache_tokens=2 * _TEXTS * _TOKENS)
    prompts = [
        each[: min(_LONGEST_PROMPT, length - tokens)]
        for each in _prompts(llm.input_processor.tokenizer)
    ]
    plain = SamplingParams(temperature=1, top_k=0, top_p=1, repetition_penalty=1, ignore_eos=True)
    params = [replace(plain, seed=seed, max_tokens=tokens) for seed in range(_TEXTS)]
    texts = [[*each.prompt_token_ids, *each.token_ids] for each in llm.generate(prompts, params)]
    starts = range(-tokens, -_PIECE_TOKENS, _PIECE_EVERY)
    return texts + [text[at : at + _PIECE_TOKENS] for text in texts for at in starts]


def _prompts(tokenizer: Tokenizer | None) -> list[list[int]]:
    if tokenizer is None:
        return [[number] for number in range(_TEXTS)]
    prompts = [tokenizer.encode(opening) or [0] for opening in _OPENINGS]
    template = ChatTemplate(tokenizer)
    # It may have no template, or one that wants more than a question.
    with suppress(InvalidRequestError):
        prompts += [
            template.encode(json.dumps([{"role": "user", "content": q}])) for q in _QUESTIONS
        ]
    return [prompts[number % len(prompts)] for number in range(_TEXTS)]
