"""Tries a large grammar in a process of its own.

llguidance recurses along references, so a long chain of them overflows the stack and kills the
process. Some grammars take minutes, and GBNF is translated in Python, which would hold the GIL.
"""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from
from pydantic import TypeAdapter

from headrace.text.calls.choice import GUIDE_TYPE, ToolChoice
from headrace.text.calls.formats import CallFormat
from headrace.text.calls.grammar import call_grammar

_SECONDS = 10
# Far less than a thread has, so that what passes here is safe there.
_STACK_BYTES = 2**21


def definition_of(form: Any, text: str) -> str:
    """`form` is one of llguidance's, or that of tool calls."""
    if form == GUIDE_TYPE:
        choice, formats = json.loads(text)
        formats = TypeAdapter(list[CallFormat]).validate_python(formats)
        form, text = "lark", call_grammar(ToolChoice.decode(choice), formats)
    return grammar_from(form, text)


def tried(form: str, text: str) -> str:
    """What `definition_of` gives, once it is known to compile safely. Else raises ValueError."""
    try:
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            input=json.dumps([form, text]).encode(),
            capture_output=True,
            timeout=_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            cwd="/",  # the user's files must not shadow our imports
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it takes over {_SECONDS} seconds to compile; simplify it") from None
    if child.returncode < 0:
        raise ValueError("it is nested too deeply to compile; simplify it")
    child.check_returncode()
    definition, error = json.loads(child.stdout)
    if error:
        raise ValueError(error)
    return str(definition)


def _try(form: str, text: str) -> tuple[str, str]:
    try:
        definition = definition_of(form, text)
    except (ValueError, RecursionError) as error:
        return "", str(error)
    # Its verdict needs the real tokenizer. Here it has only to come back.
    LLMatcher(LLTokenizer("byte"), definition, log_level=0).compute_bitmask()
    return definition, ""


if __name__ == "__main__":
    os.nice(10)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_try, *json.load(sys.stdin)).result(), sys.stdout)
