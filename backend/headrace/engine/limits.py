"""How large the KV pool is, and how long a sequence may be."""

from dataclasses import dataclass

from headrace.errors import InvalidOptionError, InvalidRequestError, ModelError
from headrace.options import EngineOptions
from headrace.step import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class Limits:
    trained_length: int
    max_model_len: int
    num_blocks: int

    @property
    def sequence_tokens(self) -> int:
        """Prompt and output together. A sequence of this length fits the pool alone."""
        return min(self.max_model_len, self.num_blocks * BLOCK_TOKENS)

    def check_prompt(self, tokens: int) -> None:
        limit = self.sequence_tokens
        if tokens < limit:
            return
        if limit == self.trained_length:
            remedy = "; --max-model-len is already the most that this model allows"
        else:
            bounds = {
                "--max-model-len": self.max_model_len,
                "--kv-cache-tokens": self.num_blocks * BLOCK_TOKENS,
            }
            remedy = " or raise " + " and ".join(f for f, most in bounds.items() if tokens >= most)
        raise InvalidRequestError(
            f"the prompt has {tokens} tokens, but the limit is {limit} for the prompt and at least"
            f" one new token; shorten it{remedy}"
        )


def checked_length(options: EngineOptions, trained_length: int) -> int:
    if (options.max_model_len or 0) > trained_length:
        raise InvalidOptionError(
            f"max_model_len is {options.max_model_len}, but the model was trained for"
            f" {trained_length} positions; give at most that"
        )
    return options.max_model_len or trained_length


def pool_blocks(options: EngineOptions, length: int, block_bytes: int, free_bytes: int) -> int:
    """`free_bytes` is what remains with the weights loaded."""
    fitting = free_bytes // block_bytes
    if options.kv_cache_tokens is None:
        if fitting < 2:
            raise ModelError("the weights leave no memory for a KV cache; use a smaller model")
        return min(fitting // 2, options.max_num_seqs * blocks_for(length))
    blocks = blocks_for(options.kv_cache_tokens)
    if blocks > fitting:
        raise InvalidOptionError(
            f"kv_cache_tokens is {options.kv_cache_tokens}, which takes"
            f" {blocks * block_bytes / 1e9:.1f} GB, but {free_bytes / 1e9:.1f} GB is free;"
            f" give at most {fitting * BLOCK_TOKENS}"
        )
    return blocks
