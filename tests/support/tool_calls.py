"""A scripted model that calls tools, and the tools it calls."""

import json

from tests.support.checkpoints import scripted_llama

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Zürich"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
NOW = {"type": "function", "function": {"name": "now"}}

# After "count" it answers as Hermes and Qwen do, and after "spaces" as Llama 3 does.
_RESPELLED = {
    "▁one": "Let me look.\n<tool_",
    "▁two": 'call>\n{"name": "wea',
    "▁three": 'ther", "arguments": {"city": ',
    "▁four": '"Zürich"}}\n</tool_call>\n',
    "▁five": '<tool_call>\n{"name": "now", "arguments": {',
    "▁six": "}}\n</tool_call>",
    "▁Hello": '{"name": "weather",',
    "▁world": '"parameters": {"city"',
    "!": ': "Paris"}}',
}
_TEMPLATE = "{{ tools | tojson if tools }}{{ lead }}{{ ' ' + messages[-1].content }}"


def calling_llama(folder):
    file = scripted_llama(folder) / "tokenizer.json"
    definition = json.loads(file.read_text("utf-8"))
    for entry in definition["model"]["vocab"]:
        entry[0] = _RESPELLED.get(entry[0], entry[0])
    file.write_text(json.dumps(definition))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder
