"""The headers that a model with channels writes. Its template prints only one of each kind.

In harmony, gpt-oss's format, an answer is several messages. Each has a header with its channel,
perhaps a recipient before or after that, and perhaps the type of its text.
"""

from dataclasses import replace

from headrace.text.calls.formats import CallFormat, atoms, escaped, joined, optional

CHANNEL, CONSTRAINT = "<|channel|>", "<|constrain|>"
# Words are listed, since with any word allowed each mask would try the whole vocabulary.
_TYPE = optional(escaped(CONSTRAINT)) + optional("(?:json|JSON|code)")


def _channel(names: str) -> str:
    return joined(escaped(CHANNEL), f"(?:{names})")


def in_any_order(own: CallFormat, middle: str) -> CallFormat:
    """The recipient makes a message a call, even on the channel of thoughts."""
    channel = _channel("commentary|analysis")
    return replace(
        own,
        opening=optional(channel) + own.opening,
        # From there on, the model cannot turn to a tool that it knows only from its training.
        trigger=f"(?:{joined(channel, 'to=')}|{own.opening})",
        middle=optional(channel) + _TYPE + escaped(atoms(middle)[-1]),
    )


def text_headers(printed: str) -> str:
    """Those of an answer, and of what is said before a call."""
    recipient = optional(r"to=[\w.-]{1,64}")
    channel = _channel("final|commentary|analysis(?= to=)")
    return joined(channel, recipient + _TYPE + escaped(atoms(printed)[-1]))
