"""The blocks that families compose their models from."""

from headrace.models.blocks.attention import Attention
from headrace.models.blocks.block import Block
from headrace.models.blocks.embedding import Embedding
from headrace.models.blocks.experts import Experts
from headrace.models.blocks.lm_head import LmHead
from headrace.models.blocks.mlp import Mlp, activation_named

__all__ = ["Attention", "Block", "Embedding", "Experts", "LmHead", "Mlp", "activation_named"]
