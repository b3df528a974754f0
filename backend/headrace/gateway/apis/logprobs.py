"""Log probabilities in the forms of the two routes."""

import codecs
from collections.abc import Sequence
from typing import Any

from headrace.gateway.bodies import Json

# From Triton, for one token: itself, then the top logprobs.
TokenEntries = Sequence[Json]


def for_chat(rankings: Sequence[TokenEntries], top: int) -> Json:
    def entry(token: Json) -> Json:
        return {"token": _name(token), "logprob": token["logprob"], "bytes": token["bytes"]}

    content = [
        entry(ranking[0]) | {"top_logprobs": [entry(each) for each in _by_rank(ranking)[:top]]}
        for ranking in rankings
    ]
    return {"content": content, "refusal": None}


class ForCompletion:
    """One choice's, piece by piece. Offsets count characters of the choice's text."""

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of_prompt(self, rankings: Sequence[TokenEntries], text: str) -> Json:
        """`text` starts with the prompt."""
        offsets = []
        for ranking in rankings:
            offsets.append(self._offset)
            piece = self._decoder.decode(bytes(ranking[0]["bytes"]))
            # The tokenizer may have added what the text lacks: a first token, or a first space.
            found = (each for each in (piece, piece[1:]) if text.startswith(each, self._offset))
            self._offset += len(next(found, ""))
        return _columns(rankings, offsets)

    def of_output(self, rankings: Sequence[TokenEntries], skips_special: bool) -> Json:
        offsets = []
        for ranking in rankings:
            offsets.append(self._offset)
            if not (skips_special and ranking[0].get("special")):
                self._offset += len(self._decoder.decode(bytes(ranking[0]["bytes"])))
        return _columns(rankings, offsets)


def _columns(rankings: Sequence[TokenEntries], offsets: list[int]) -> Json:
    def top(ranking: TokenEntries) -> Any:
        if ranking[0]["logprob"] is None:
            return None
        likeliest: Json = {}
        for token in _by_rank(ranking):
            likeliest.setdefault(_name(token), token["logprob"])  # two ids may read the same
        return likeliest

    return {
        "tokens": [_name(ranking[0]) for ranking in rankings],
        "token_logprobs": [ranking[0]["logprob"] for ranking in rankings],
        "top_logprobs": [top(ranking) for ranking in rankings],
        "text_offset": offsets,
    }


def _by_rank(ranking: TokenEntries) -> list[Json]:
    return sorted(ranking, key=lambda token: token["rank"])


def _name(token: Json) -> str:
    """A part of a character is spelled as its bytes."""
    try:
        return bytes(token["bytes"]).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token["bytes"])
