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


# It rejects a call within a thought, and makes one in Mistral's manner. Its marks are special.
_THINKING = {
    "▁one": "<think>[CALL]weather[WITH]{} No.",
    "▁two": "</think>\n",
    "▁three": "[CALL]",
    "▁four": "weather",
    "▁five": "[WITH]",
    "▁six": '{"city": "Paris"}',
}
_THINKING_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls or [] %}"
    "[CALL]{{ c.function.name }}[WITH]{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ ' ' * (m.role == 'user') }}{{ m.content or '' }}{{ '</s>' * (m.role == 'assistant') }}"
    "{% endfor %}"
)


def calling_llama(folder):
    return _respelled(folder, _RESPELLED, _TEMPLATE)


def thinking_llama(folder):
    return _respelled(folder, _THINKING, _THINKING_TEMPLATE, special=["[CALL]", "[WITH]"])


def _respelled(folder, words, template, special=()):
    file = scripted_llama(folder) / "tokenizer.json"
    definition = json.loads(file.read_text("utf-8"))
    for number, entry in enumerate(definition["model"]["vocab"]):
        entry[0] = words.get(entry[0], entry[0])
        if entry[0] in special:
            added = definition["added_tokens"]
            added.append(added[0] | {"id": number, "content": entry[0]})
    file.write_text(json.dumps(definition))
    (folder / "chat_template.jinja").write_text(template)
    return folder
