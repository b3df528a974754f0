"""headrace_client, and the commands on top of it."""

import asyncio
import subprocess
from contextlib import suppress

import grpc
import pytest

from headrace_client import AsyncClient, Client, ClientError
from scripts.server import HEADRACE, Ports
from tests.support.triton import wait_for

ENDLESS = {"max_tokens": 700, "ignore_eos": True}


def command(*arguments, stdin=None):
    return subprocess.run([HEADRACE, *arguments], input=stdin, capture_output=True, text=True)


def test_cancel_ends_the_iteration_quietly(smollm):
    stream, tokens = smollm.client.stream("Once", **ENDLESS), 0
    for piece in stream:
        tokens += len(piece.token_ids)
        stream.cancel()
    assert 0 < tokens < 100
    wait_for(smollm.is_idle, 2)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"top_k": 1.5}, "top_k is 1.5; it must be a whole number"),
        ({"seed": -1}, "seed is -1"),
        ({"max_tokens": 2**32 + 2}, "max_tokens is 4294967298"),
        ({"temperature": "hot"}, "temperature is 'hot'; it must be a number"),
        ({"stop_words": [3]}, "stop_words is 3; it must be text"),
        ({"max_token": 1}, "no input 'max_token'; did you mean max_tokens"),
        ({"num_return_sequences": 2}, "use generate_all"),
    ],
)
def test_a_value_that_its_tensor_cannot_hold_is_named(script, fields, problem):
    with pytest.raises(ClientError, match=problem):
        script.client.generate("count", **fields)


def test_an_unknown_model_is_named(script):
    with Client(script.url, model="other") as client, pytest.raises(ClientError, match="'other'"):
        client.generate("count")


def test_asyncio_generates_streams_and_reports_errors(script):
    async def run():
        async with AsyncClient(script.url) as client:
            answers = await asyncio.gather(
                client.generate("spaces"),
                client.generate(messages=[{"role": "user", "content": "hi"}]),
            )
            assert [answer.text for answer in answers] == [" Hello  world!", " Sure"]
            assert "".join([piece.text async for piece in client.stream("wide")]) == "龜🫠 done"
            with pytest.raises(ClientError, match="min_p is 3") as caught:
                await client.generate("count", min_p=3)
            assert caught.value.status == "INVALID_ARGUMENT"

    asyncio.run(run())


@pytest.mark.parametrize("fields", [{"max_tokens": 1}, {"min_p": 3}])
def test_leaving_at_the_last_piece_or_an_error_cancels_nothing(script, fields):
    """Triton would leak the call."""

    async def run():
        async with AsyncClient(script.url) as client:
            for _ in range(20):
                async with client.stream("count", **fields) as stream:
                    with suppress(ClientError):
                        await anext(aiter(stream))
                assert await stream._call.code() == grpc.StatusCode.OK

    asyncio.run(run())
    for _ in range(20):
        with script.client.stream("count", **fields) as stream, suppress(ClientError):
            next(iter(stream))
        assert stream._call.code() == grpc.StatusCode.OK


def test_asyncio_cancels_by_call_and_by_task(smollm):
    async def run():
        async with AsyncClient(smollm.url) as client:
            stream, tokens = client.stream("Once", **ENDLESS), 0
            async for piece in stream:
                tokens += len(piece.token_ids)
                stream.cancel()
            assert 0 < tokens < 100
            await asyncio.to_thread(wait_for, smollm.is_idle, 2)

            task = asyncio.create_task(client.generate("Once", **ENDLESS))
            await asyncio.to_thread(wait_for, lambda: smollm.metric("requests_running") == 1)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(wait_for, smollm.is_idle, 2)

    asyncio.run(run())


def test_the_generate_command(script):
    done = command("generate", "count", "--url", script.url, "--stop", " four")
    assert (done.returncode, done.stdout, done.stderr) == (0, " one two three\n", "")
    done = command("generate", "-", "--url", script.url, "--max-tokens", "1", stdin="count")
    assert (done.stdout, done.stderr) == (" one\n", "[cut at --max-tokens]\n")


def test_the_chat_command_keeps_and_clears_its_history(smollm):
    lines = "My name is Ada.\nWhat is my name?\n/clear\nWhat is my name?\n"
    done = command("chat", "--url", smollm.url, "--max-tokens", "20", stdin=lines)
    history, expected = [], []
    for line in lines.splitlines():
        if line == "/clear":
            history = []
            continue
        history.append({"role": "user", "content": line})
        expected.append(smollm.client.generate(messages=history, max_tokens=20).text)
        history.append({"role": "assistant", "content": expected[-1]})
    assert expected[1] != expected[2]
    assert (done.returncode, done.stdout) == (0, "\n".join(expected) + "\n")


@pytest.mark.parametrize("arguments", [["generate", "hi"], ["chat"]])
def test_with_no_server_a_command_says_how_to_start_one(arguments):
    done = command(*arguments, "--url", f"127.0.0.1:{Ports.free().grpc}", stdin="")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "headrace serve" in line


def test_a_url_with_a_scheme_and_a_model_of_another_contract_are_named(script):
    for given, problem in [
        ((f"http://{script.url}",), "no scheme"),
        ((script.url, "engine"), "other inputs"),
    ]:
        with pytest.raises(ClientError, match=problem), Client(*given) as client:
            client.connect()
