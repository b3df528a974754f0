"""One sequence's output as text, ending at its first stop string."""

from collections.abc import Collection, Sequence

from headrace.text.incremental import IncrementalDecoder
from headrace.text.tokenizer import Tokenizer

# While stop strings are sought, a special token that matters is one lone surrogate, which neither
# decoded text nor a stop string can hold.
_STAND_INS = range(0xD800, 0xE000)


def stand_ins(token_ids: Collection[int]) -> dict[int, str]:
    return dict(zip(token_ids, map(chr, _STAND_INS), strict=False))


class TextStream:
    """Joined, the pieces are the same however the tokens were grouped.

    The engine and the detokenizer each run one over the same tokens, and so agree on the end.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        shown: Sequence[int] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        """The special tokens in `shown` come out as their `stand_ins`."""
        self.stopped_by: str | None = None
        self._decoder = IncrementalDecoder(tokenizer, prompt)
        named = [token for text in stop for token in tokenizer.special_tokens_in(text)]
        self._stand_ins = stand_ins(dict.fromkeys([*shown, *named]))
        spelled = {} if skip_special_tokens else tokenizer.special_tokens
        self._special = spelled | self._stand_ins
        self._for_stand_ins = {
            ord(c): spelled.get(token) for token, c in self._stand_ins.items() if token not in shown
        }
        # By what is sought, the stop string that it stands for.
        self._stop = {text: text for text in stop}
        for text in stop if named else ():
            self._stop[tokenizer.replace_special_tokens(text, self._stand_ins)] = text
        self._protected_tokens = min_tokens
        # Text that may be the start of a stop string.
        self._held = ""

    def push(self, token_id: int) -> str:
        """Takes a token and returns the text that is now safe to send."""
        text = self._held + self._decoder.push(token_id) + self._special.get(token_id, "")
        self._protected_tokens -= 1
        matches = []
        if self._protected_tokens < 0:
            matches = [(text.index(sought), sought) for sought in self._stop if sought in text]
        if matches:
            start, sought = min(matches)
            self.stopped_by = self._stop[sought]
            return self._shown(text[:start])
        return self._safe_part(text)

    def extend(self, token_ids: Sequence[int]) -> str:
        fresh = None
        if len(token_ids) > 1 and self._special.keys().isdisjoint(token_ids):
            fresh = self._decoder.push_all(token_ids, self._has_no_stop)
        if fresh is None:
            return "".join([self.push(token_id) for token_id in token_ids])
        self._protected_tokens -= len(token_ids)
        return self._safe_part(self._held + fresh)

    def finish(self, token_ids: Sequence[int] = (), stopped_by: int | str | None = None) -> str:
        """Takes the last tokens, and returns their text with all that was held back.

        If `stopped_by` is a token id, the last token ended the sequence and is no part of its text.
        """
        text = self.extend(token_ids[:-1] if isinstance(stopped_by, int) else token_ids)
        return text if self.stopped_by else text + self._shown(self._held) + self._decoder.flush()

    def _has_no_stop(self, fresh: str) -> bool:
        text = self._held + fresh
        return not any(stop in text for stop in self._stop)

    def _safe_part(self, text: str) -> str:
        safe = min((_unfinished_match(text, stop) for stop in self._stop), default=len(text))
        self._held = text[safe:]
        return self._shown(text[:safe])

    def _shown(self, text: str) -> str:
        return text.translate(self._for_stand_ins) if self._for_stand_ins else text


def _unfinished_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that is the beginning of `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
