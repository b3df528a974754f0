"""Writes the Lark grammar of a request's calls."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from headrace.errors import brief
from headrace.text.calls.choice import Function, ToolChoice
from headrace.text.calls.formats import BLANK, CallFormat, Keyed, escaped, joined, pattern
from headrace.text.calls.schemas import Parameters
from headrace.text.calls.string_formats import PATTERNS
from headrace.text.json_schemas import WHITESPACE, Json, adapted, with_subschemas
from headrace.validation import json_depth

_ANYTHING = "(?s:.*)"
# llguidance keeps which keys it has seen in 64 bits.
_MOST_IN_ANY_ORDER = 64
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_PYTHON_WORDS: dict[str, Json] = {"boolean": {"True": True, "False": False}, "null": {"None": None}}


class _Entry(NamedTuple):
    rule: str
    is_required: bool


def call_grammar(choice: ToolChoice, formats: Sequence[CallFormat]) -> str:
    """Raises ValueError, which names the function, if a strict schema cannot be enforced."""
    lark, starts = _Lark(), []
    writers = [_Arguments(lark, function) for function in choice.functions]
    for form in formats:
        named = (
            f"{lark.text(joined(escaped(w.name), form.middle))} {w.rule(form.keyed)}"
            for w in writers
        )
        call = lark.rule(" | ".join(named))
        calls = f"{lark.text(BLANK + form.opening)} {call}"
        if form.between is not None and choice.allows_several:
            calls += f" ({lark.text(BLANK + form.between)} {call})*"
        calls = lark.rule(f"{calls} {lark.marks(form.closing)}")
        # A token may run on past the call's end: into free text, or at least into a blank.
        if choice.allows_several and choice.starts_free and not form.only_at_start:
            calls += f" {lark.text('(?s:.+)')}?"
        else:
            calls += "+" * (choice.allows_several and form.between is None) + f" {lark.blank}"
        starts.append(calls)
    if choice.answer is not None:
        starts.append(lark.json(adapted(choice.answer)))
    return lark.whole(" | ".join(starts))


class _Lark:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    @property
    def blank(self) -> str:
        return self.text(BLANK.removesuffix("?")) + "?"

    def whole(self, start: str) -> str:
        # Without forcing, a model may cut a fixed text into whichever tokens it is used to.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str, is_terminal: bool = False) -> str:
        if body not in self._names:
            name = self.new_name()
            self._names[body] = self.define(name.upper() if is_terminal else name, body)
        return self._names[body]

    def lazy(self, terminal: str) -> str:
        """It ends at its first match."""
        if (body := f"lazy {terminal}") not in self._names:
            self._names[body] = self.new_name()
            self.define(f"{self._names[body]}[lazy]", terminal)
        return self._names[body]

    def text(self, regex: str) -> str:
        return self.rule(f"/{regex}/", is_terminal=True)

    def marks(self, regex: str) -> str:
        return self.text(BLANK + regex) if regex else ""

    def json(self, schema: Json) -> str:
        options = WHITESPACE | dict(schema.get("x-guidance", {}))
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def entries(self, entries: Sequence[_Entry], other: str | None, separator: str) -> str:
        """Each at most once, and in any order: a model that must keep one would skip arguments."""
        ordered = sorted(entries, key=lambda entry: not entry.is_required)
        tracked, more = ordered[:_MOST_IN_ANY_ORDER], ordered[_MOST_IN_ANY_ORDER:]
        required = sum(entry.is_required for entry in tracked)
        rest = self.new_name()
        tail = " ".join(f"({separator} {each.rule}){'?' * (not each.is_required)}" for each in more)
        firsts = [f"{each.rule} {rest}::{1 << bit:#x}" for bit, each in enumerate(tracked)]
        nexts = [
            f"{separator} {each.rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, each in enumerate(tracked)
        ]
        if other:
            firsts.append(f"{other} {rest}::0x0")
            nexts.append(f"{separator} {other} {rest}::_")
        if not tracked:
            return self.rule(f"({other} ({separator} {other})*)?" if other else '""')
        nexts.append((tail or '""') + f" %if is_ones([0:{required}])" * bool(required))
        self.define(f"{rest}::_", " | ".join(nexts))
        return self.rule(" | ".join(firsts + ['""'] * (not required)))


class _Arguments:
    """The rules for one function's arguments."""

    def __init__(self, lark: _Lark, function: Function) -> None:
        self.name = function.name
        self._lark = lark
        self._parameters = _enforceable(function)
        self._is_strict = function.strict
        self._quoted_values: dict[str, str] = {}
        self.rule = cache(self._rule)

    def _rule(self, keyed: Keyed | None) -> str:
        lark, root = self._lark, self._parameters.root
        if keyed is None:
            if not root.keys() <= _PLAIN_OBJECT or root.get("additionalProperties") is not False:
                return lark.rule(f"{lark.blank} {self._json(root)}")
            keyed = Keyed("", ':"', '"', ":", "", ",")
            inside = self._object(root, keyed, lambda key: json.dumps(key, ensure_ascii=False))
            return lark.rule(" ".join([lark.marks(r"\{"), inside, lark.marks(r"\}")]))
        objects = [each for each in self._parameters.alternatives(root) if each["type"] == "object"]
        return lark.rule(" | ".join(self._object(each, keyed, str) for each in objects))

    def _object(self, schema: Json, keyed: Keyed, spelled: Callable[[str], str]) -> str:
        lark, properties = self._lark, schema.get("properties", {})
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        declared = dict.fromkeys(required, others) | properties
        entries = [
            _Entry(self._entry(f"/{escaped(spelled(key))}/", value, keyed), key in required)
            for key, value in declared.items()
            if value is not False
        ]
        free = {
            f"/{_searched(key)}/": each for key, each in schema.get("patternProperties", {}).items()
        }
        untaken = r"/[\w.-]{1,64}/" + f" & ~/{'|'.join(map(escaped, declared))}/" * bool(declared)
        further = [
            self._entry(f"({untaken} & {key})", value, keyed)
            for key, value in (free or {f"/{_ANYTHING}/": others}).items()
            if value is not False
        ]
        other = lark.rule(" | ".join(further)) if further else None
        return lark.entries(entries, other, lark.marks(pattern(keyed.separator)))

    def _entry(self, key: str, schema: Any, keyed: Keyed) -> str:
        lark = self._lark

        def opening(after_key: str) -> str:
            before = f"/{BLANK}{pattern(keyed.before_key)}/"
            return lark.rule(f"{before} {key} /{after_key}/", is_terminal=True)

        closing = lark.marks(pattern(keyed.after_other))
        if not keyed.has_raw_text:
            value = self._json(schema) if keyed.quote == '"' else self._quoted(schema, keyed)
            return lark.rule(f"{opening(pattern(keyed.before_other) + BLANK)} {value} {closing}")
        ways = []
        for each in self._parameters.alternatives(schema):
            if each["type"] == "string":
                text = self._raw_text(each, keyed.after_text.rstrip())
                ways.append(f"{opening(escaped(keyed.before_text))} {text}")
                continue
            # Templates print a flag as Python does, and their models have learned that.
            words = _PYTHON_WORDS.get(each["type"], {})
            values = [lark.text(w) for w, it in words.items() if it in each.get("enum", [it])]
            for value in (self._json(each), *values):
                ways.append(f"{opening(escaped(keyed.before_other))} {value} {closing}")
        return lark.rule(" | ".join(ways))

    def _json(self, schema: Any) -> str:
        whole = self._parameters.alone(schema if isinstance(schema, dict) else {})
        return self._lark.json(_for_llguidance(whole, self._is_strict))

    def _raw_text(self, schema: Json, ending: str, before: str = "") -> str:
        """Up to the first `ending`. A new line before that is no part of it."""
        bare = ending.strip()
        patterns = (PATTERNS.get(schema.get("format", "")), schema.get("pattern"))
        rules = [f"/{_searched(each)}/" for each in patterns if each]
        if "enum" in schema:
            rules.append(f"/{'|'.join(map(escaped, schema['enum']))}/")
        fewest, most = schema.get("minLength", 0), schema.get("maxLength", "")
        length, start = f"(?s:.{{{fewest},{most}}})", f"/{escaped(before)}/ " * bool(before)
        is_bounded = (fewest, most) != (0, "")
        if is_bounded and not rules:
            # With no negation over the whole text, whose cost in llguidance grows with the bound.
            end = f"(?:{escaped(ending.removesuffix(bare))})?{escaped(bare)}"
            early = f" & ~/(?s:.{{0,{fewest - 1}}}){end}{_ANYTHING}/" * bool(fewest)
            body = f"{start}(/{length}{end}/{early})"
            return self._lark.lazy(self._lark.rule(body, is_terminal=True))
        rules += [f"/{length}/"] * is_bounded
        body = " & ".join(
            [*(rules or [f"/{_ANYTHING}/"]), f"~/{_ANYTHING}{escaped(bare)}{_ANYTHING}/"]
        )
        whole = f"{start}({body}) /{escaped(ending if rules else bare)}/"
        return self._lark.rule(whole, is_terminal=True)

    def _quoted(self, schema: Any, keyed: Keyed) -> str:
        """A value that is as in JSON, but for bare keys and another quote."""
        lark, known = self._lark, json.dumps(schema)
        if known not in self._quoted_values:
            name = self._quoted_values[known] = lark.new_name()
            ways = map(partial(self._quoted_kind, keyed), self._parameters.alternatives(schema))
            lark.define(name, " | ".join(ways))
        return self._quoted_values[known]

    def _quoted_kind(self, keyed: Keyed, schema: Json) -> str:
        lark, kind = self._lark, schema["type"]
        if kind == "string":
            return self._raw_text(schema, keyed.quote, before=keyed.quote)
        if kind not in ("array", "object"):
            return self._json(schema)
        if "enum" in schema:
            fixed = (self._quoted(_only(each), keyed) for each in schema["enum"])
            return lark.rule(" | ".join(fixed))
        if kind == "object":
            inner = Keyed("", ":" + keyed.quote, keyed.quote, ":", "", ",", keyed.quote)
            return " ".join([lark.text(r"\{"), self._object(schema, inner, str), lark.marks(r"\}")])
        return " ".join([lark.text(r"\["), self._items(schema, keyed), lark.marks(r"\]")])

    def _items(self, schema: Json, keyed: Keyed) -> str:
        comma, fixed = self._lark.text("," + BLANK), schema.get("prefixItems", schema.get("items"))
        if isinstance(fixed, list):
            return f" {comma} ".join(self._quoted(each, keyed) for each in fixed)
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or fixed is False:
            return ""
        item = self._quoted(fixed, keyed)
        more = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}" * (most != 1)
        return f"({item}{f' ({comma} {item}){more}' * bool(more)}){'?' * (not fewest)}"


def _enforceable(function: Function) -> Parameters:
    """Unless it is strict, it does without what cannot be enforced: at worst, all but types."""
    parameters = Parameters(function.parameters)
    if not (problem := _problem(parameters, function.strict)):
        return parameters
    if function.strict:
        raise ValueError(
            f"the parameters of {brief(function.name)} cannot be enforced: {problem};"
            " change them, or leave out strict"
        )
    if not _problem(loosened := Parameters(_loosened(function.parameters), is_lenient=True), False):
        return loosened
    # The parser reads a value by its type, so those must hold.
    types = {key: {"type": kinds} for key, kinds in parameters.kinds().items()}
    return Parameters({"properties": types, "additionalProperties": True})


def _problem(parameters: Parameters, is_strict: bool) -> str:
    return _refusal(_for_llguidance(parameters.alone(parameters.root), is_strict))


def _refusal(schema: Json) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema)))


def _for_llguidance(schema: Json, is_strict: bool) -> Json:
    # Some models have learned to write every letter beyond ASCII as an escape.
    options = {"lenient": not is_strict, "json_allow_general_unicode_escapes": True}
    options |= dict(schema.get("x-guidance", {}))
    return schema | {"x-guidance": options}


def _loosened(schema: Any) -> Any:
    """Without each keyword that fails by itself, such as a pattern that looks ahead."""
    if not isinstance(schema, dict):
        return schema
    kept = with_subschemas(schema, lambda _, each: _loosened(each))
    for key, value in schema.items():
        is_plain = key != "$ref" and json_depth(value) <= isinstance(value, list)
        if is_plain and _refusal(_for_llguidance({key: value}, False)):
            del kept[key]
    return kept


def _searched(regex: str) -> str:
    """JSON Schema's patterns match anywhere, unless they are anchored."""
    start, end = regex.startswith("^"), regex.endswith("$") and not regex.endswith(r"\$")
    inner = regex_to_lark(regex[start : len(regex) - end], "dw")
    return f"{_ANYTHING * (not start)}(?:{inner}){_ANYTHING * (not end)}"


def _only(value: Any) -> Json:
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [_only(each) for each in value]}
    if isinstance(value, dict):
        rules = {"properties": {key: _only(each) for key, each in value.items()}}
        return {"type": "object", "required": list(value), "additionalProperties": False} | rules
    return {"const": value}
