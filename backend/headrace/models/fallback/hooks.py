"""Our entries in transformers' attention and mask interfaces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "headrace"


class Mask(NamedTuple):
    """Stands in for a layer's mask, which is never built."""

    # From batch, head, query and key indices to whether the query sees the key.
    rule: Callable[..., Tensor]


class AttentionCall(NamedTuple):
    # Each [tokens, heads, head_dim].
    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    mask: Any
    extras: dict[str, Any]


# Not every model hands keywords down to its attention, so the handler travels beside the call.
_handler: ContextVar[Callable[[AttentionCall], Tensor]] = ContextVar("attention handler")


@contextmanager
def attending(handler: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """Gives each attention call in the block to `handler`, which answers in the queries' shape."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    call = AttentionCall(queries, keys, values, scale, attention_mask, extras)
    return _handler.get()(call)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda mask_function, **_: Mask(mask_function))
