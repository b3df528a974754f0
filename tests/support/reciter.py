"""A model that recites answers, in which a token may come more than once.

It sees only its position, so the length to which a request cuts its prompt picks the answer.
"""

import itertools

import torch
import transformers

_SHORTEST_PROMPT = 32


def reciter(folder, tokenizer, answers, end_ids):
    """Saves a real GPT-2 whose layer does nothing, and gives each answer's length of prompt."""
    scripts = [tokenizer.encode(answer) for answer in answers]
    *starts, end = itertools.accumulate(map(len, scripts), initial=_SHORTEST_PROMPT)
    config = transformers.GPT2Config(
        vocab_size=tokenizer.backend.get_vocab_size(),
        n_positions=end + _SHORTEST_PROMPT,
        n_embd=128,
        n_layer=1,
        n_head=2,
        bos_token_id=None,
        eos_token_id=end_ids,
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    body = model.transformer
    body.h[0].attn.c_proj.weight.zero_()
    body.h[0].mlp.c_proj.weight.zero_()
    # The head is the embedding, in which no vector is as near to a token's as its own.
    recited = body.wte.weight[list(itertools.chain(*scripts))]
    body.wpe.weight[starts[0] - 1 : end - 1] = 100 * recited
    model.save_pretrained(folder)
    return starts
