"""Checkpoints whose vocabulary is a SentencePiece `tokenizer.model`."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, processors

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_PROBE = "The mill's  wheel turns\n12 times a minute: 水車 🌊"


def disagrees(file: Path, backend: Any) -> bool:
    """Whether a converted tokenizer differs from SentencePiece itself on an ordinary text."""
    from sentencepiece import SentencePieceProcessor

    try:
        expected = SentencePieceProcessor(model_file=str(file)).encode(_PROBE)
    except RuntimeError:  # other formats use this file name too
        return False
    return bool(backend.encode(_PROBE, add_special_tokens=False).ids != expected)


def internlm2_tokenizer(file: Path, config: dict[str, Any]) -> Any:
    """InternLM2's own tokenizer code does not work with transformers 5, so it is built here."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto
    from transformers import PreTrainedTokenizerFast

    model = ModelProto.FromString(file.read_bytes())
    # Its chat tokens take over the ids of placeholders.
    renamed = {
        int(id): each["content"] for id, each in config.get("added_tokens_decoder", {}).items()
    }
    vocabulary = {renamed.get(id, each.piece): id for id, each in enumerate(model.pieces)}
    kinds = {id: _CONTROL if id in renamed else each.type for id, each in enumerate(model.pieces)}
    words = {piece: id for piece, id in vocabulary.items() if kinds[id] == _NORMAL}
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(words, key=lambda word: -model.pieces[words[word]].score)
        for cut in range(1, len(word))
        if word[:cut] in words and word[cut:] in words
    ]
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    spaced = model.normalizer_spec.add_dummy_prefix
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1)] * spaced
    )
    backend.add_special_tokens(
        [p for p, id in vocabulary.items() if kinds[id] in (_UNKNOWN, _CONTROL)]
    )
    whole = [piece for piece, id in vocabulary.items() if kinds[id] == _USER_DEFINED]
    backend.add_tokens([AddedToken(piece, normalized=not spaced) for piece in whole])
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=config.get("chat_template"),
    )
    if config.get("add_bos_token", True):
        pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", vocabulary["<s>"])]
        )
    return pretrained
