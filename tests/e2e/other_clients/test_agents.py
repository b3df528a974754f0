"""Agents complete a tool loop with their defaults, against a scripted model that thinks."""

import json

import pytest

from tests.e2e.conftest import API_KEY
from tests.support.agent import ANSWER, ASKING, KNOWING, LOOKING

pytestmark = pytest.mark.slow
TOOL = f'''
import json, sys
ASKING, asked = {ASKING!r}, []

def weather(city: str) -> str:
    """The weather in a city."""
    asked.append(city)
    return "sunny"
'''
PROGRAMS = {
    "openai chat": """
import openai, pydantic

class Place(pydantic.BaseModel):
    city: str

client, messages = openai.OpenAI(), [{"role": "user", "content": ASKING}]
tools = [openai.pydantic_function_tool(Place, name="weather")]
while len(messages) < 4:
    with client.chat.completions.stream(model="agent", messages=messages, tools=tools) as stream:
        messages.append(said := stream.get_final_completion().choices[0].message)
    for call in said.tool_calls or ():
        result = weather(call.function.parsed_arguments.city)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
answer, seen = said.content, [messages[1].reasoning, said.reasoning]
""",
    "openai responses": """
import openai, pydantic

class Place(pydantic.BaseModel):
    city: str

client, items = openai.OpenAI(), [{"role": "user", "content": ASKING}]
tools = [openai.pydantic_function_tool(Place, name="weather")]
for _ in range(2):
    with client.responses.stream(model="agent", input=items, tools=tools) as stream:
        items += (response := stream.get_final_response()).output
    if (call := items[-1]).type == "function_call":
        result = weather(call.parsed_arguments.city)
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
answer, seen = response.output_text, items
""",
    "anthropic": """
import anthropic

runner = anthropic.Anthropic().beta.messages.tool_runner(
    model="agent",
    max_tokens=2000,
    thinking={"type": "enabled", "budget_tokens": 1024},
    tools=[anthropic.beta_tool(weather)],
    messages=[{"role": "user", "content": ASKING}],
    stream=True,
)
seen = [stream.get_final_message() for stream in runner]
answer = seen[-1].content[-1].text
""",
    "openai-agents": """
import agents

agent = agents.Agent(name="helper", tools=[agents.function_tool(weather)])
result = agents.Runner.run_sync(agent, ASKING)
answer, seen = result.final_output, result.to_input_list()
""",
    "openai-agents streamed": """
import agents, asyncio

async def main():
    agent = agents.Agent(name="helper", tools=[agents.function_tool(weather)])
    result = agents.Runner.run_streamed(agent, ASKING)
    async for _ in result.stream_events():
        pass
    return result.final_output, result.to_input_list()

answer, seen = asyncio.run(main())
""",
}
LANGCHAIN = """
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model

agent = create_agent(init_chat_model({model}, streaming=sys.argv[1] == "True"), [weather])
seen = agent.invoke({{"messages": [{{"role": "user", "content": ASKING}}]}})["messages"]
answer = seen[-1].text
"""
REPORT = "\nprint(json.dumps([asked, answer, repr(seen)]))"


def variables(agent):
    return {
        "OPENAI_BASE_URL": agent.openai_url,
        "OPENAI_API_KEY": API_KEY,
        "OPENAI_DEFAULT_MODEL": "agent",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "ANTHROPIC_BASE_URL": agent.openai_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": API_KEY,
        "LANGSMITH_TRACING": "false",
    }


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_sdk_completes_a_tool_loop(agent, alone, name):
    printed = alone("python", "-c", TOOL + PROGRAMS[name] + REPORT, **variables(agent))
    asked, answer, seen = json.loads(printed)
    assert (asked, answer) == (["Paris"], ANSWER) and LOOKING in seen and KNOWING in seen


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "model", ['"openai:agent"', '"openai:agent", use_responses_api=True', '"anthropic:agent"']
)
def test_langchain_completes_a_tool_loop(agent, alone, model, streams):
    program = TOOL + LANGCHAIN.format(model=model) + REPORT
    asked, answer, _ = json.loads(alone("python", "-c", program, str(streams), **variables(agent)))
    assert (asked, answer) == (["Paris"], ANSWER)


def test_codex_runs_a_command_and_answers(agent, alone):
    codex = alone("python", "-c", "import codex_cli_bin as c; print(c.bundled_codex_path())")
    provider = f'{{name="Headrace", base_url="{agent.openai_url}", env_key="KEY"}}'
    settings = [f"model_providers.headrace={provider}", 'model_provider="headrace"']
    # Each of these would reach for the network.
    settings += ["analytics.enabled=false", "check_for_update_on_startup=false"]
    settings += ["features.plugins=false", "features.apps=false"]
    # Its own sandbox needs rights that a container may lack, and the script only runs `echo`.
    command = ["exec", "--json", "--skip-git-repo-check", "--sandbox=danger-full-access"]
    command += ["--model=agent", *(f"--config={each}" for each in settings), ASKING]
    events = map(json.loads, alone(codex.strip(), *command, KEY=API_KEY).splitlines())
    *others, last = events
    items = {e["item"]["type"]: e["item"] for e in others if e["type"] == "item.completed"}
    assert items["command_execution"]["aggregated_output"].strip().endswith("sunny")
    assert (items["agent_message"]["text"], last["type"]) == (ANSWER, "turn.completed")
    assert last["usage"]["cached_input_tokens"] > 0.45 * last["usage"]["input_tokens"]
