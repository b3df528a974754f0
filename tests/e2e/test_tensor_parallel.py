"""Several ranks behind a real Triton, on gloo."""

import json
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from headrace import LLM, SamplingParams
from headrace_client import ClientError
from scripts.server import HEADRACE, launched
from tests.support.checkpoints import SMOLLM
from tests.support.engines import chosen
from tests.support.faults import ENDLESS
from tests.support.ranks import followers
from tests.support.triton import Triton, is_gone, wait_for


@contextmanager
def serving(model, size):
    with launched(
        [HEADRACE, "serve", model, f"--tensor-parallel-size={size}", "--dtype=float32"]
    ) as server:
        triton, ranks = Triton(server.ports), followers(psutil.Process(server.process.pid))
        assert len(ranks) == size - 1
        with triton.client:
            yield server, triton, ranks
    wait_for(lambda: all(map(is_gone, ranks)), seconds=10)


def assert_answers_as_one_rank(triton, model, prompt):
    params = SamplingParams(max_tokens=24, logprobs=0, prompt_logprobs=0)
    [expected] = LLM(model, dtype="float32").generate(prompt, params)
    answer = triton.client.generate(
        prompt, max_tokens=24, return_log_probs=True, return_prompt_log_probs=True
    )
    assert answer.token_ids == expected.token_ids
    assert answer.logprobs == pytest.approx(chosen(expected.logprobs), abs=1e-3)
    assert answer.prompt_logprobs == pytest.approx(chosen(expected.prompt_logprobs), abs=1e-3)


@pytest.mark.slow
def test_two_ranks_answer_as_one_and_the_death_of_one_fails_open_requests(talker):
    with serving(talker, 2) as (_, triton, [rank]):
        assert_answers_as_one_rank(triton, talker, "count one two")
        assert triton.health() == 200
        with triton.client.stream("count", **ENDLESS) as stream:
            pieces = iter(stream)
            next(pieces)
            rank.kill()
            with pytest.raises(ClientError, match=r"rank 1 \(at 127.0.0.1\) is gone"):
                list(pieces)
        assert triton.health() == 503
        wait_for(lambda: triton.health() == 200, 120)
        assert_answers_as_one_rank(triton, talker, "count one two")


@pytest.mark.slow
def test_three_ranks_on_a_real_model_and_none_outlives_a_killed_launcher():
    with serving(SMOLLM, 3) as (server, triton, _):
        assert_answers_as_one_rank(triton, SMOLLM, "A headrace is the channel that")
        server.process.kill()


@contextmanager
def two_hosts():
    """Network namespaces joined by one link. Gives the prefix that runs a command in each."""
    assert shutil.which("ip"), "this test needs root, and `ip` from iproute2"
    names = [f"hr{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            commands += [f"-n {name} addr add 192.0.2.{number}/24 dev wire"]
            commands += [f"-n {name} link set {link} up" for link in ("lo", "wire")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.mark.slow
def test_a_rank_on_another_host_joins_under_torchrun_and_both_notice_a_cut_link(talker):
    [expected] = LLM(talker).generate("count one", SamplingParams(max_tokens=24))
    torchrun = Path(sys.executable).with_name("torchrun")
    join = [torchrun, "--nproc-per-node", "1", "-m", "headrace.rank", "192.0.2.1:29501"]
    options = ["--tensor-parallel-size=2", "--nnodes=2", "--master-addr=192.0.2.1"]
    with two_hosts() as (first, second), ExitStack() as running:
        rank = running.enter_context(
            subprocess.Popen([*second, *join], stderr=subprocess.PIPE, text=True)
        )
        running.callback(rank.terminate)
        server = running.enter_context(launched([*first, HEADRACE, "serve", talker, *options]))

        def ask(**body):
            url = f"127.0.0.1:{server.ports.http}/v2/models/ensemble/generate"
            command = [*first, "curl", "-s", "-m", "30", url, "-d", json.dumps(body)]
            return json.loads(subprocess.check_output(command))

        assert ask(text_input="count one", max_tokens=24)["output_ids"] == expected.token_ids
        subprocess.run([*second, "ip", "link", "set", "wire", "down"], check=True)
        assert "rank 1 (at 192.0.2.2)" in ask(text_input="count")["error"]
        assert "rank 0 is gone" in rank.communicate(timeout=30)[1]
