"""Decodes a token at a time, giving out only text that later tokens cannot change.

tokenizers' DecodeStream is not enough here: it cannot be flushed when generation ends inside a
character, and it holds back whole characters that share a token with an unfinished one.
"""

from collections.abc import Callable, Sequence

from headrace.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# How much of a prompt's end a decoder looks at.
CONTEXT_TOKENS = 16
_LONGEST_INVALID_RUN = 64


class IncrementalDecoder:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # Tokens are decoded behind some earlier ones, or a leading space would be dropped.
        self._context: list[int] = []
        self._context_text = ""
        # Tokens since the text last ended on a whole character, and how much of it is out.
        self._pending: list[int] = []
        self._given = 0
        self._restart_at_end([t for t in prompt[-CONTEXT_TOKENS:] if tokenizer.has_text(t)])

    def push(self, token_id: int) -> str:
        if not self._tokenizer.has_text(token_id):
            return ""
        self._pending.append(token_id)
        text = self._pending_text()
        settled = text.rstrip(_UNFINISHED)
        fresh = settled[self._given :]
        self._given += len(fresh)
        if settled == text:
            self._restart_after(self._pending)
        elif len(text) - len(settled) > _LONGEST_INVALID_RUN:
            # Bytes that far back can no longer become a character, and decoding them again at
            # every token would take quadratic time.
            recent, given = self._pending[-3:], self._given
            self._restart_after([])
            self._pending = recent
            fresh += text[given : len(text) - len(self._pending_text())]
        return fresh

    def push_all(self, token_ids: Sequence[int], accepts: Callable[[str], bool]) -> str | None:
        """What pushing each would give, from one decoding; or None, with nothing pushed.

        Pushing singly differs only where bytes are cut off or invalid, and those show as U+FFFD.
        """
        run = [*self._pending, *filter(self._tokenizer.has_text, token_ids)]
        text = self._tokenizer.decode(self._context + run)
        fresh = text[len(self._context_text) + self._given :]
        if _UNFINISHED in text or not text.startswith(self._context_text) or not accepts(fresh):
            return None
        self._restart_at_end(run)
        return fresh

    def flush(self) -> str:
        """The rest, with U+FFFD for a character that was cut off."""
        rest = self._pending_text()[self._given :]
        self._given += len(rest)
        return rest

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte fallback spoils a whole run of bytes for one bad byte, the context's included.
        return self._tokenizer.decode(self._pending)

    def _restart_at_end(self, token_ids: list[int]) -> None:
        """The context is the shortest end of them that is whole characters."""
        for start in reversed(range(len(token_ids))):
            text = self._tokenizer.decode(token_ids[start:])
            if _UNFINISHED not in text:
                self._context, self._context_text = token_ids[start:], text
                self._pending, self._given = [], 0
                return

    def _restart_after(self, context: list[int]) -> None:
        self._context, self._context_text = context, self._tokenizer.decode(context)
        self._pending, self._given = [], 0
