"""JSON schemas of many kinds, each bounded so that even a random model reaches its end."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, low=0, high=3):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


def text(**rules):
    return {"type": "string", **rules}


WORD = text(maxLength=10)
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
FLAG = {"type": "boolean"}
CAT, DOG = record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"}, good=FLAG)

SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(a=record(b=record(c=array(FLAG)))),
    record(name=WORD, age=SMALL, ok=FLAG) | {"required": ["age"]},
    record(**{'clé "龜"\n': WORD, "🫠": {"const": "a\\b/\t"}}),
    array(record(x=SMALL, y=SMALL), 1, 2),
    {"type": "array", "prefixItems": [WORD, FLAG, {"type": "null"}], "items": False, "minItems": 3},
    {"enum": ["red", "réd", 1, 12, None, {"a": [1]}]},
    {"anyOf": [WORD, SMALL, array(SMALL)]},
    {"oneOf": [CAT, DOG]},
    {"allOf": [SMALL, {"minimum": 100}]},
    record(note={"type": ["string", "null"], "maxLength": 6}),
    record(pet={"$ref": "#/$defs/cat"}) | {"$defs": {"cat": CAT}},
    record() | {"patternProperties": {"^x_[a-z]{1,4}$": FLAG}, "maxProperties": 2},
    record(code=text(pattern="^[A-Z]{2}-[0-9]{3}$")),
    record(day=text(format="date"), host=text(format="ipv4")),
    record(id=text(format="uuid"), at={"anyOf": [text(format="date-time"), {"type": "null"}]}),
    text(minLength=4, maxLength=6),
    record(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1.5, "multipleOf": 0.25}),
    array(SMALL | {"multipleOf": 7}, 2, 4),
    SMALL,
]


def chain(length):
    """References that lead, in the end, to the number 7."""
    links = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {"const": 7}}}
