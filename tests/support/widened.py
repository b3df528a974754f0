import torch
import transformers

from headrace.models.families import read_decoder
from headrace.models.loader import TunedModel
from headrace.store.source import Source
from headrace.weights.sharding import Shard
from tests.support.reference import ReferenceBackend


def widened(file):
    """A transformers model with the weights that a quantized checkpoint holds."""
    source = Source.named(file)
    config, decoder = (
        transformers.AutoConfig.from_pretrained(source.folder),
        read_decoder(source.folder),
    )
    config.__dict__.pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    loaded = TunedModel.load(decoder, source.weights(), "none", ReferenceBackend(), 64, Shard())
    for declared, packed in zip(decoder.weight_map.parts, loaded.weights, strict=True):
        for name, weight in declared.items():
            sizes = getattr(weight, "modules", None) or {weight.module: weight.width}
            for module, rows in zip(
                sizes, packed[name].weight.split([*sizes.values()]), strict=True
            ):
                model.get_submodule(module).weight.data = rows
    return model
