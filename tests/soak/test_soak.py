"""Ten times the load that a small server can carry. `make soak` shows the long run's figures."""

import asyncio
import random
import time
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.server import HEADRACE, launched
from tests.soak.traffic import WAYS, recipes, traffic
from tests.support.checkpoints import PIECES, sentencepiece_tokenizer, tiny_llama
from tests.support.triton import Triton, wait_for

OVERLOAD, SEATS, QUEUE = 10, 4, 8
FLAGS = [
    f"--max-num-seqs={SEATS}",
    f"--max-queued-requests={QUEUE}",
    "--kv-cache-tokens=640",
    "--max-num-batched-tokens=64",
    "--speculative=ngram",
    "--num-threads=1",
    "--max-restarts=0",
    "--drain-seconds=3600",
]
# Memory is read after each part. The first three are the warm-up.
PARTS, WARM_PARTS = 10, 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # Slow enough on one core that the other can send and refuse ten times as much.
    sizes = {"hidden_size": 288, "intermediate_size": 1024, "num_hidden_layers": 10}
    folder = tiny_llama(tmp_path_factory.mktemp("soak"), vocab_size=len(PIECES), **sizes)
    return sentencepiece_tokenizer(folder)


def megabytes(server):
    launcher, triton, *models = processes = server.processes()
    named = {"launcher and gateway": launcher, "Triton": triton}
    for process in models:
        paths = [Path(word) for word in process.cmdline() if word.endswith("/1/model.py")]
        named |= {path.parts[-3]: process for path in paths}
    regions = {m.path for each in processes for m in each.memory_maps() if "/dev/shm" in m.path}
    sizes = {name: process.memory_info().rss for name, process in named.items()}
    sizes["shared memory"] = sum(Path(region).stat().st_size for region in regions)
    return {name: size / 1e6 for name, size in sizes.items()}


async def capacity(load, count):
    """Requests a second, from as many clients as keep every seat taken."""
    numbers, start = iter(range(-count, 0)), time.monotonic()

    async def client():
        for number in numbers:
            await load.one(number)

    await asyncio.gather(*(client() for _ in range(SEATS + 2)))
    return count / (time.monotonic() - start)


async def offer(load, numbers, rate):
    """At Poisson times, whatever becomes of them. Returns the seconds that sending took."""
    rng, tasks, start = random.Random(numbers[0]), [], time.monotonic()
    due = start
    for number in numbers:
        due += rng.expovariate(rate)
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.ensure_future(load.one(number)))
    seconds = time.monotonic() - start
    await asyncio.gather(*tasks)
    return seconds


async def overload(server, cookbook, count):
    async with traffic(server.ports, cookbook) as load:
        rate = await capacity(load, count // 100)
        before, seconds, memory = load.endings.copy(), 0, []
        for part in range(PARTS):
            numbers = range(part * count // PARTS, (part + 1) * count // PARTS)
            seconds += await offer(load, numbers, OVERLOAD * rate)
            memory.append(megabytes(server))
    print(f"\n{count} requests at {count / seconds:.0f} a second; capacity is {rate:.1f}")
    print(dict(by_ending(load.endings - before)))
    return load.endings, memory, count / seconds / rate


def by_ending(endings):
    return Counter(ending for _, ending in endings.elements())


def soak(model, count):
    cookbook = recipes(model, count // 100)
    with launched([HEADRACE, "serve", model, *FLAGS]) as server:
        triton = Triton(server.ports)
        endings, memory, times_capacity = asyncio.run(overload(server, cookbook, count))
        wait_for(triton.is_idle)
        seen = by_ending(endings)
        assert seen.total() == count + count // 100
        assert seen["refused"] > count / 2 and len(seen) == 5
        assert all(endings[way, "completed"] and endings[way, "refused"] for way in WAYS)
        # Of a request whose client left, only the engine knows how it ended.
        for ending in ("completed", "refused", "timed out"):
            counted = triton.metric(f"requests_{ending.replace(' ', '_')}_total")
            assert seen[ending] <= counted <= seen[ending] + seen["left"], ending
        assert triton.metric("requests_failed_total") == 0
        for name in (
            "requests_cancelled",
            "preemptions",
            "accepted_draft_tokens",
            "prefix_cache_hit_tokens",
        ):
            print(name, happened := triton.metric(f"{name}_total"))
            assert happened, name
        triton.assert_healthy()
        # It drains for an hour if any of its processes still holds a request.
        server.process.terminate()
        try:
            assert server.process.wait(30) == 0
        finally:
            server.process.kill()
    return memory, times_capacity


def test_a_short_soak(model):
    soak(model, 3000)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_long_soak_leaves_memory_flat(model):
    (memory, times_capacity), grown = soak(model, 50_000), {}
    assert times_capacity > 0.95 * OVERLOAD, "the client fell behind; run it on a quiet machine"
    for name in memory[0]:
        sizes = [each[name] for each in memory]
        print(f"{name:22} MB:", *(f"{size:6.1f}" for size in sizes))
        grown[name] = sizes[-1] - sizes[WARM_PARTS - 1]
    # 150 bytes for each request would be more.
    assert max(grown.values()) < 5, grown
