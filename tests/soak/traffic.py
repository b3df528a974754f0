"""Mixed requests over every way in. Each must end exactly once, and as it would alone."""

import asyncio
import json
import random
import re
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import aiohttp

from headrace import LLM, SamplingParams, StructuredOutputsParams
from headrace_client import AsyncClient, ClientError
from tests.soak.harsh_traffic import HarshTraffic

_WORDS = [" one", " two", " three", " Hello", " world", "!", " 龜", " x"]
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"type": "string", "maxLength": 40}},
    "required": ["a", "b"],
}
_GUIDES = [("regex", "[a-f]{80,200}"), ("regex", "( one| two)+!"), ("json", json.dumps(_SCHEMA))]
_BAD_FIELDS = [{"top_k": -7}, {"min_p": 3.0}, {"stop_token_ids": [10**6]}, {"min_tokens": 10**6}]
_BY_TRITON = re.compile("Triton's queue is full|Exceeds maximum queue size")
_HTTP_PATHS = {
    ("http", True): "/v2/models/ensemble/generate_stream",
    ("http", False): "/v2/models/ensemble/generate",
    ("unary", False): "/v2/models/ensemble_unary/generate",
    ("openai", True): "/v1/completions",
    ("openai", False): "/v1/completions",
}
WAYS = [("grpc", True), ("grpc", False), *_HTTP_PATHS]


@dataclass
class Recipe:
    prompt: str
    fields: dict
    guide: tuple[str, str] | None
    # Each sequence's text when it runs alone, with no drafts and no prefix cache.
    solo: list[str]


def recipes(model, count):
    rng, llm, made = random.Random(0), LLM(model, enable_prefix_caching=False), []
    openings = ["".join(rng.choices(_WORDS, k=length)) for length in (0, 30, 60)]
    for _ in range(count):
        prompt = rng.choice(openings) + "".join(rng.choices(_WORDS, k=rng.randint(1, 40)))
        fields = {"max_tokens": rng.randint(20, 300), "temperature": 0.0, "n": 1}
        if rng.random() < 0.5:
            fields |= {"temperature": 0.75, "top_p": 0.875, "seed": rng.getrandbits(32)}
            fields["n"] = rng.choice([1, 1, 1, 2])
        if rng.random() < 0.2:
            fields["repetition_penalty"] = 1.25
        guide = rng.choice(_GUIDES) if rng.random() < 0.2 else None
        if not guide and rng.random() < 0.2:
            fields["stop"] = [rng.choice([" two", "!", "ab"])]
        structure = guide and StructuredOutputsParams(**dict([guide]))
        [result] = llm.generate(prompt, SamplingParams(**fields, structured_outputs=structure))
        made.append(Recipe(prompt, fields, guide, [output.text for output in result.outputs]))
    return made


class Traffic:
    def __init__(self, ports, recipes, grpc, http):
        self._ports, self._recipes, self._grpc, self._http = ports, recipes, grpc, http
        # By way and ending.
        self.endings = Counter()
        # Of the refusals, those by Triton itself, which none of our metrics counts.
        self.refused_by_triton = 0
        self.harsh = HarshTraffic(ports.http, http, grpc)

    async def one(self, number):
        rng = random.Random(number)
        recipe, way = rng.choice(self._recipes), rng.choice(WAYS)
        [plan] = rng.choices(["read", "leave", "bad", "hurry"], [70, 15, 10, 5])
        fields = recipe.fields | {"priority": rng.randint(-1, 1)}
        fields |= {"cache_salt": f"{number}"} if rng.random() < 0.3 else {}
        fields |= rng.choice(_BAD_FIELDS) if plan == "bad" else {}
        fields |= {"timeout": rng.uniform(0.01, 0.5)} if plan == "hurry" else {}
        patience = rng.uniform(0, 0.8) if plan == "leave" else 600
        try:
            texts = await asyncio.wait_for(self._read(recipe, way, fields), patience)
            assert plan != "bad" and texts == recipe.solo, (number, way, texts, recipe)
            ending = "completed"
        except asyncio.TimeoutError:
            assert plan == "leave", f"request {number} on {way} never ended"
            ending = "left"
        except ClientError as error:
            self.refused_by_triton += bool(_BY_TRITON.search(str(error)))
            ending = _ending(str(error), plan, fields)
        self.endings[way, ending] += 1

    async def _read(self, recipe, way, fields):
        texts, ended = [""] * len(recipe.solo), []
        async with aclosing(self._pieces(recipe, way, fields)) as pieces:
            async for index, text, reason in pieces:
                assert index not in ended, "a piece came after the last"
                texts[index] += text
                ended += [index] * bool(reason)
        assert len(ended) == len(texts), "it ended with no reason"
        return texts

    def _pieces(self, recipe, way, fields):
        if way[0] == "openai":
            guide = {f"guided_{recipe.guide[0]}": recipe.guide[1]} if recipe.guide else {}
            return self._over_http(way, {"prompt": recipe.prompt, **fields, **guide})
        names = {"n": "num_return_sequences", "stop": "stop_words"}
        inputs = {names.get(name, name): value for name, value in fields.items()}
        if recipe.guide:
            inputs["guided_decoding_guide_type"] = recipe.guide[0].replace("json", "json_schema")
            inputs["guided_decoding_guide"] = recipe.guide[1]
        if way[0] == "grpc":
            return self._over_grpc(recipe.prompt, inputs | {"stream": way[1]})
        if "timeout" in inputs:
            inputs["timeout"] = round(inputs["timeout"] * 1e6)
        return self._over_http(way, {"text_input": recipe.prompt, **inputs})

    async def _over_grpc(self, prompt, inputs):
        async with self._grpc._open(prompt, inputs) as stream:
            async for piece in stream:
                yield piece.index, piece.text, piece.finish_reason

    async def _over_http(self, way, body):
        port = self._ports.openai if way[0] == "openai" else self._ports.http
        url = f"http://127.0.0.1:{port}{_HTTP_PATHS[way]}"
        async with self._http.post(url, json=body | {"stream": way[1]}) as response:
            error = None
            async for line in response.content:
                if line.strip() in (b"", b"data: [DONE]"):
                    continue
                assert error is None, "something came after the error"
                event = json.loads(line.removeprefix(b"data: "))
                if not (error := event.get("error")):
                    for piece in _pieces_of(event):
                        yield piece
        if error:
            raise ClientError(str(error))


def _pieces_of(event):
    if "choices" in event:
        return [(each["index"], each["text"], each["finish_reason"]) for each in event["choices"]]
    columns = [event[name] for name in ("sequence_index", "text_output", "finish_reason")]
    return zip(*columns, strict=True) if isinstance(columns[0], list) else [columns]


def _ending(message, plan, fields):
    if "is overloaded" in message or _BY_TRITON.search(message):
        return "refused"
    if plan == "hurry" and "reached its deadline" in message:
        return "timed out"
    named = [name for name in fields if re.search(rf"\b{name} is ", message)]
    assert plan == "bad" and named, message
    return "invalid"


@asynccontextmanager
async def traffic(ports, recipes):
    pool, never = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with (
        AsyncClient(f"127.0.0.1:{ports.grpc}") as grpc,
        aiohttp.ClientSession(connector=pool, timeout=never) as http,
    ):
        await grpc.connect()
        yield Traffic(ports, recipes, grpc, http)
