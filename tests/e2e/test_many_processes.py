"""Several detokenizers and gateways give what one of each does."""

from contextlib import ExitStack
from itertools import permutations

import pytest
from openai import NotFoundError, OpenAI

from benchmarks.many_streams import ROUTES, check_order, expected_text, idle_server
from tests.e2e.conftest import agent_llama, served
from tests.support.faults import ENDLESS
from tests.support.triton import scalar, wait_for

pytestmark = pytest.mark.slow
SEVERAL = "--detokenizer-count=3", "--api-server-count=2"


def test_256_streams_keep_their_order_and_every_process_takes_a_share():
    def seconds(role):
        return [sum(each.cpu_times()[:2]) for name, each in server.every_role() if name == role]

    with idle_server(0.01, *SEVERAL) as server:
        before = {role: seconds(role) for role in ("detokenizer", "gateway")}
        for run in [*ROUTES.values()] * 2:
            check_order(run(server, 200), expected_text(200))
        for role, count in (("detokenizer", 3), ("gateway", 2)):
            spent = [now - then for now, then in zip(seconds(role), before[role], strict=True)]
            assert len(spent) == count and min(spent) > sum(spent) / 20, spent


def test_a_stored_response_is_found_through_any_gateway(tmp_path):
    with served(agent_llama(tmp_path), "--served-model-name=agent", *SEVERAL) as triton:
        keeper, _ = (each for role, each in triton.server.every_role() if role == "gateway")
        port, clients = triton.openai.base_url.port, {}

        def at_the_keeper():
            return sum(c.laddr.port == port and bool(c.raddr) for c in keeper.net_connections())

        with ExitStack() as stack:
            for _ in range(200):
                client = stack.enter_context(OpenAI(base_url=triton.openai.base_url, api_key="-"))
                before = at_the_keeper()
                client.models.list()
                clients[at_the_keeper() > before] = client.responses
                if len(clients) == 2:
                    break
            for one, other in permutations([clients[True], clients[False]]):
                made = one.create(model="agent", input="Hi", max_output_tokens=16)
                assert other.retrieve(made.id) == made
                other.create(
                    model="agent", input="Hi", max_output_tokens=16, previous_response_id=made.id
                )
                other.delete(made.id)
                with pytest.raises(NotFoundError, match="is not stored"):
                    one.retrieve(made.id)


def test_the_last_data_is_marked_final_and_a_cancel_reaches_the_engine(talker):
    with served(talker, *SEVERAL) as triton:
        endless = [triton.client.stream("a", **ENDLESS) for _ in range(6)]
        # Long enough for heartbeats, which go to any instance.
        arrays = {"text_input": scalar(b"a", object), "max_tokens": scalar(400, "int32")}
        for _ in range(10):
            [response] = triton.grpc_responses(**arrays)
            assert response.get_response().parameters["triton_final_response"].bool_param
        for stream in endless:
            stream.cancel()
        wait_for(triton.is_idle, 5)
