from dataclasses import replace
from typing import Any

from headrace.models.blocks import Experts
from headrace.models.decoder import Decoder
from headrace.models.families import granite, llama
from headrace.ops.interface import Routing

# transformers 5 can save its own names too.
_RENAMES = {
    r"experts\.gate_up_proj$": "input_linear.weight",
    r"experts\.down_proj$": "output_linear.weight",
    r"router\.weight$": "router.layer.weight",
}


def describe(config: Any) -> Decoder:
    model = granite.compose(config, experts)
    return replace(model, renames=model.renames | _RENAMES)


def experts(config: Any, index: int) -> Experts:
    name = f"model.layers.{index}.block_sparse_moe"
    return Experts(
        expert=llama.mlp(config, index, "block_sparse_moe.experts.{}"),
        count=config.num_local_experts,
        stacked=(f"{name}.input_linear.weight", f"{name}.output_linear.weight"),
        router_module=f"{name}.router.layer",
        routing=Routing(config.num_experts_per_tok, renormalizes=True),
    )
