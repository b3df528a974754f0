"""From one prompt's relays to the arrays of its responses."""

from collections.abc import Collection

from headrace.text.answer import AnswerReader
from headrace.text.calls.parser import CallParser
from headrace.text.calls.syntax import Place, Syntax
from headrace.text.stream import TextStream
from headrace.text.tokenizer import Tokenizer
from headrace.triton_models.contracts import outputs
from headrace.triton_models.contracts.tensors import Arrays
from headrace.triton_models.transport.relay import Delta, Opening


class Decoding:
    """The sequences of one prompt."""

    def __init__(self, opening: Opening, tokenizer: Tokenizer, wanted: Collection[str]) -> None:
        self._opening, self._wanted = opening, wanted
        self._tokenizer = tokenizer
        self._readers: dict[int, AnswerReader] = {}
        # For the vLLM contract: how each sequence stands when it has no new token.
        is_vllm = opening.contract == "vllm"
        self._standing = [Delta(index) for index in range(opening.sequences * is_vllm)]
        # For the LLM API's, which repeats it in every response.
        self._text_so_far = ""

    def arrays(self, parts: list[Delta]) -> list[Arrays]:
        """One entry for each response."""
        opening, tokenizer = self._opening, self._tokenizer
        texts, thoughts = {}, {}
        for part in parts:
            texts[part.index], thoughts[part.index] = self._text_and_thought(part)
        if opening.contract == "llmapi" and parts:
            self._text_so_far += texts[0]
            return [outputs.llmapi_arrays(opening, parts[0], self._text_so_far)]
        if opening.contract == "vllm" and parts:
            return [outputs.vllm_arrays(opening, self._with_all_others(parts), texts, tokenizer)]
        return [
            outputs.text_arrays(opening, group, texts, thoughts, tokenizer)
            | outputs.token_arrays(opening, group, self._wanted)
            for group in outputs.grouped(opening, parts)
        ]

    def _text_and_thought(self, part: Delta) -> tuple[str, str]:
        opening = self._opening
        echo = "" if part.index in self._readers else self._begin(part.index)
        reader = self._readers[part.index]
        piece = reader.read(part.token_ids, bool(part.finish_reason), part.stopped_by)
        if not opening.wants_parts:
            return echo + piece.content, piece.reasoning
        piece.cached_tokens = opening.cached_tokens
        return piece.encode(), ""

    def _begin(self, index: int) -> str:
        opening, parser, marks = self._opening, None, []
        skips = opening.skip_special_tokens
        if opening.syntax:
            syntax, place = Syntax.decode(opening.syntax[0]), Place(*opening.syntax[1])
            parser, marks = CallParser(syntax, place, not skips), [*syntax.marks]
        stream = TextStream(
            self._tokenizer, opening.prompt_end, opening.stop, opening.min_tokens, marks, skips
        )
        self._readers[index] = AnswerReader(stream, parser)
        return opening.echo

    def _with_all_others(self, parts: list[Delta]) -> list[Delta]:
        every = self._standing[:]
        for part in parts:
            every[part.index] = part
            self._standing[part.index] = Delta(
                part.index,
                cumulative_logprob=part.cumulative_logprob,
                finish_reason=part.finish_reason,
            )
        return every
