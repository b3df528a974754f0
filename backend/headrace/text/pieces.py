"""Checkpoints whose vocabulary is a SentencePiece `tokenizer.model`."""

from pathlib import Path
from typing import Any

from tokenizers import processors

from headrace.store.vocabulary import CONTROL, from_pieces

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
    pieces = [renamed.get(id, each.piece) for id, each in enumerate(model.pieces)]
    kinds = [CONTROL if id in renamed else each.type for id, each in enumerate(model.pieces)]
    scores, spaced = [each.score for each in model.pieces], model.normalizer_spec.add_dummy_prefix
    backend = from_pieces(pieces, kinds, scores, spaced)
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=config.get("chat_template"),
    )
    if config.get("add_bos_token", True):
        pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", pieces.index("<s>"))]
        )
    return pretrained
