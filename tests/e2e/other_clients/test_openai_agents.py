"""A tool loop on the default model."""

import json

import pytest

pytestmark = pytest.mark.slow
CITIES = ["Tokyo", "Oslo", "Cork", "Lima", "Cairo", "Rome", "Delhi", "Paris", "Quito", "Perth"]
PROGRAM = '''
import asyncio, json, sys
import agents, openai

agents.set_tracing_disabled(True)
asked = []

@agents.function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return f"It is sunny and {10 + len(asked)} degrees in {city}."

async def main(url, choice, *cities):
    client = openai.AsyncOpenAI(base_url=url, api_key="unused")
    model = agents.OpenAIChatCompletionsModel((await client.models.list()).data[0].id, client)
    settings = agents.ModelSettings(temperature=0, tool_choice=choice, max_tokens=200)
    agent = agents.Agent(
        name="helper",
        instructions="Use the tool to answer.",
        model=model,
        tools=[get_weather],
        model_settings=settings,
    )
    history, turns = [], []
    for number, city in enumerate(cities):
        before = len(asked)
        history.append({"role": "user", "content": f"Weather in {city}, please."})
        if number % 2:
            result = agents.Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, history)
        history = result.to_input_list()
        turns.append([asked[before:], result.final_output])
    print(json.dumps(turns))

asyncio.run(main(*sys.argv[1:]))
'''


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_ten_turns_each_call_the_tool_and_answer(default_model, outside, choice):
    url = f"http://127.0.0.1:{default_model.ports.http}/v1"
    turns = json.loads(outside("python", "-c", PROGRAM, url, choice, *CITIES))
    assert [asked for asked, _ in turns] == [[city] for city in CITIES]
    assert all(str(11 + number) in answer for number, (_, answer) in enumerate(turns))
