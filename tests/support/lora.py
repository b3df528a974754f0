"""Adapters that PEFT itself has made, and what it computes with them."""

import peft
import torch

from tests.support.checkpoints import oracle


def random_adapter(base, folder, seed=0, size=0.1, **config):
    """`base` is a folder, or a model. A new adapter would change nothing, so it gets noise."""
    settings = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | config
    model = base if isinstance(base, torch.nn.Module) else oracle(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data = size * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return folder


def peft_logprobs(base, adapter, prompt, token_ids):
    """Of each of the answer's tokens. `adapter` may be None."""
    model = base if isinstance(base, torch.nn.Module) else oracle(base)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        logits = model(torch.tensor([prompt + token_ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(token_ids)), token_ids].tolist()
