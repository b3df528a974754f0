"""A tokenizer from a SentencePiece vocabulary, wherever that was stored."""

from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

# The kinds of piece.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5


def from_pieces(
    pieces: Sequence[str], kinds: Sequence[int], scores: Sequence[float], spaced: bool
) -> Any:
    """With `spaced`, a text gets a space before it."""
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    words = {piece: number for piece, number in vocabulary.items() if kinds[number] == NORMAL}
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(words, key=lambda word: -scores[words[word]])
        for cut in range(1, len(word))
        if word[:cut] in words and word[cut:] in words
    ]
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1)] * spaced
    )
    by_kind = list(zip(pieces, kinds, strict=True))
    backend.add_special_tokens([piece for piece, kind in by_kind if kind in (UNKNOWN, CONTROL)])
    whole = (piece for piece, kind in by_kind if kind == USER_DEFINED)
    backend.add_tokens([AddedToken(piece, normalized=not spaced) for piece in whole])
    return backend
