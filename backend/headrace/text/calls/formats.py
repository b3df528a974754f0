"""The ways in which a model may spell a tool call.

A pattern here is a regular expression that Python and llguidance read alike. It starts and ends
with something other than a blank, and whoever uses it allows a blank on either side.
"""

import re
from dataclasses import dataclass

# A space, or new lines and an indent. Given no bound, a model may write blanks for ever.
BLANK = r"(?: |\n{1,2}[ \t]{0,32})?"
_MARK = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf'{_MARK}|</?\w+|"\w+"|\w+|.', re.DOTALL)
_SPACED = re.compile(rf"{_MARK}|[{{}}\[\]:,]")
_ESCAPES = {ord(letter): "\\" + letter for letter in "\\.+*?()|[]{}^$/"}
_ESCAPES |= {code: f"\\x{code:02x}" for code in range(0x20)}


@dataclass(frozen=True)
class Keyed:
    """Arguments that are no JSON object. These are plain texts, not patterns."""

    before_key: str
    # From the key's end to a string, and from there on.
    before_text: str
    after_text: str
    # The same for any other value.
    before_other: str
    after_other: str
    separator: str
    # What encloses a string within a value. Where that is not JSON's, keys there are bare.
    quote: str = '"'

    @property
    def has_raw_text(self) -> bool:
        """Whether a string argument is spelled otherwise than a string within a value."""
        return self.before_text != self.before_other + self.quote


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, the name, `middle`, the arguments and `closing`."""

    opening: str
    middle: str
    closing: str
    # The start of `opening` that tells a call. If empty, it takes a known name and `middle` too.
    trigger: str
    # From a call's arguments to the next name, where calls come as one list that ends the answer.
    between: str | None = None
    # None for a JSON object.
    keyed: Keyed | None = None
    only_at_start: bool = False


def escaped(text: str) -> str:
    return text.translate(_ESCAPES)


def atoms(text: str) -> list[str]:
    """Tags and words whole, and other characters singly."""
    return _ATOM.findall(text)


def is_mark(atom: str) -> bool:
    return bool(re.fullmatch(_MARK, atom))


def pattern(text: str) -> str:
    """Matches the text, with or without blanks where it has them and around tags and brackets."""
    result, last = "", ""
    for atom in atoms(text.strip()):
        if not atom.isspace():
            has_gap = last and (
                last.isspace() or _SPACED.fullmatch(last) or _SPACED.fullmatch(atom)
            )
            result += BLANK * bool(has_gap) + escaped(atom)
        last = atom
    return result


def joined(*patterns: str) -> str:
    return BLANK.join(filter(None, patterns))


def optional(given: str) -> str:
    """With the blank after it."""
    return f"(?:{given}{BLANK})?"


_NAME = joined(r"\{", optional(pattern('"type": "function",')) + pattern('"name": "'))
_ARGUMENTS = joined('"', ",", '"(?:arguments|parameters)"', ":")
_TAG, _END_TAG, _NEXT = "<tool_call>", escaped("</tool_call>"), joined(r"\}", "[,;]", _NAME)

_HERMES = CallFormat(joined(_TAG, _NAME), _ARGUMENTS, joined(r"\}", _END_TAG), _TAG)
HERMES_EXAMPLE = '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}\n</tool_call>'
_HERMES_LIST = CallFormat(
    joined(_TAG, r"\[", _NAME), _ARGUMENTS, joined(r"\}", r"\]", _END_TAG), _TAG, _NEXT
)
_LLAMA_3 = CallFormat(
    optional(escaped("<|python_tag|>")) + _NAME, _ARGUMENTS, r"\}", "", _NEXT, only_at_start=True
)
JSON_LIST = CallFormat(
    joined(r"\[", _NAME), _ARGUMENTS, joined(r"\}", r"\]"), "", _NEXT, only_at_start=True
)
# Models write these whatever their template shows, so they are always read.
COMMON_FORMATS = (_HERMES, _HERMES_LIST, _LLAMA_3, JSON_LIST)
COMMON_THOUGHT = ("<think>", "</think>")
COMMON_MARKS = "<tool_call></tool_call><|python_tag|><think></think>"
