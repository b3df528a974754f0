from dataclasses import replace
from typing import Any

from headrace.models.blocks import Experts
from headrace.models.decoder import Decoder
from headrace.models.families import llama, mistral
from headrace.ops.interface import Routing


def describe(config: Any) -> Decoder:
    model = llama.compose(config, mistral.attention, experts)
    # transformers 5 can save its own names too.
    return replace(model, renames=model.renames | {r"\.mlp\.": ".block_sparse_moe."})


def experts(config: Any, index: int) -> Experts:
    name = f"model.layers.{index}.block_sparse_moe"
    gate, down, up = (f"{name}.experts.{{}}.w{number}" for number in (1, 2, 3))
    return Experts(
        expert=llama.mlp(config, index, in_modules=(gate, up), out_module=down),
        count=config.num_local_experts,
        stacked=(f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"),
        router_module=f"{name}.gate",
        routing=Routing(config.num_experts_per_tok, renormalizes=True),
    )
