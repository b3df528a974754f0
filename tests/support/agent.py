"""A scripted model that thinks, calls a tool, and answers once it has the result.

It sees only its last token, so the template ends the prompt with a cue that picks the script. No
two scripts can share a token, which is why each cuts the marks of a thought in another place.
"""

from tests.support.checkpoints import scripted_llama

ASKING, LOOKING, CALL = "Weather in Paris?", "I should look.", ("weather", {"city": "Paris"})
KNOWING, ANSWER = "Now I know.", "It is sunny."
# Off its script it takes the lowest token, which a grammar's blanks would let it do for long.
NO_BLANKS = {"temperature": 0, "logit_bias": {7 + ord("\n"): -100}}
_OPENING = '<tool_call>\n{"name": "weather", "arguments": {"city":'
_SHELL = """<tool_call>{"name": "exec_command", "arguments": {"cmd": "echo sun''ny"}}</tool_call>"""
_NOW = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
_EDIT = '<tool_call>{"name": "files__edit", "arguments": {"input": "a\\nb"}}</tool_call>'
_CALL = [_OPENING, '▁"Paris"}}', "\n</tool_call>"]
_OSLO = ['{"city":', '▁"Oslo"}']
_SCRIPTS = [
    ["[ask]", "<thi", "nk>\nI", "▁should▁look.", "\n</thi", "nk>\n\n", *_CALL, "<end>"],
    ["[told]", "<th", "ink>", "Now", "▁I▁know.", "</th", "ink>\n", "It", "▁is", "▁sunny.", "<end>"],
    ["[json]", "<t", "hink>", "Braces,", "▁then.", "</t", "hink>\n", *_OSLO, "<end>"],
    ["[shell]", "<think>Run▁it.</think>", _SHELL, "<end>"],
    ["[two]", "First.", _NOW, "Then.", _EDIT, "<end>"],
    ["▁"],
    ["[tags]", "Say", "<system>", "▁so.", "<end>"],
    # It thinks for ever, unless something closes the thought.
    ["<think>", "Hm", ",▁hm", "Hm"],
    ["[dwell]", "<think>"],
    ["</think>", "Quick.", "<end>"],
]
_TEMPLATE = """\
{{ tools | tojson if tools }}
{%- for m in messages %}<{{ m.role }}>
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content or '' }}
{%- for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor -%}
<end>
{%- endfor %}
{%- if add_generation_prompt %}<assistant>
{%- set said = messages[-1].content or '' %}
{%- if enable_thinking is false and not tools %}<think></think>
{%- elif opens %}<think>
{%- elif 'sunny' in said %}[told]
{%- elif said in ('json', 'two', 'tags', 'dwell') %}[{{ said }}]
{%- elif 'exec_command' in tools | tojson %}[shell]
{%- else %}[ask]{% endif %}
{%- endif %}"""


def agent_llama(folder):
    return scripted_llama(folder, _SCRIPTS, _TEMPLATE, length=2**17)
