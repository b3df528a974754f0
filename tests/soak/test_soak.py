"""Ten times the load that a small server can carry. `make soak` shows the long run's figures."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from scripts.server import HEADRACE, launched
from tests.soak.harsh_traffic import KINDS
from tests.soak.memory import Gauge
from tests.soak.traffic import WAYS, recipes, traffic
from tests.support.checkpoints import PIECES, sentencepiece_tokenizer, tiny_llama
from tests.support.triton import Triton, wait_for

OVERLOAD, SEQUENCES, QUEUE = 10, 4, 8
FLAGS = [
    f"--max-num-seqs={SEQUENCES}",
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


# So often a harsh request comes beside the others.
HARSH_EVERY = 150
# The first is slow enough on one core that the other can send and refuse ten times as much. The
# second gets all that the client can send, so that no core rests.
SIZES = {
    "slow model": {"hidden_size": 288, "intermediate_size": 1024, "num_hidden_layers": 10},
    "fast model": {},
}


TIMES_CAPACITY = {"slow model": OVERLOAD, "fast model": 4 * OVERLOAD}


def model_of(size, folder):
    return sentencepiece_tokenizer(tiny_llama(folder, vocab_size=len(PIECES), **SIZES[size]))


async def watch_peak(server, peaks):
    while True:
        with suppress(psutil.Error):
            peaks.append(sum(each.memory_info().rss for each in server.processes()) / 1e6)
        await asyncio.sleep(0.2)


async def capacity(load, count):
    """Requests a second, from as many clients as keep the batch full."""
    numbers, start = iter(range(-count, 0)), time.monotonic()

    async def client():
        for number in numbers:
            await load.one(number)

    await asyncio.gather(*(client() for _ in range(SEQUENCES + 2)))
    return count / (time.monotonic() - start)


async def offer(load, numbers, rate):
    """At Poisson times, whatever becomes of them. Gives the seconds that it sent, and rested."""
    rng, tasks, start = random.Random(numbers[0]), [], time.monotonic()
    due, idle = start, psutil.cpu_times().idle
    for number in numbers:
        due += rng.expovariate(rate)
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.ensure_future(load.one(number)))
        if number % HARSH_EVERY == 0:
            tasks.append(asyncio.ensure_future(load.harsh.one(number // HARSH_EVERY)))
    seconds, idle = time.monotonic() - start, psutil.cpu_times().idle - idle
    await asyncio.gather(*tasks)
    return seconds, idle / psutil.cpu_count()


async def overload(server, cookbook, count, times, gauge):
    async with traffic(server.ports, cookbook) as load:
        rate = await capacity(load, count // 100)
        before, seconds, memory = load.endings.copy(), 0, []
        peaks, idle = [], 0
        watching = asyncio.ensure_future(watch_peak(server, peaks))
        for part in range(PARTS):
            numbers = range(part * count // PARTS, (part + 1) * count // PARTS)
            sending, resting = await offer(load, numbers, times * rate)
            seconds, idle = seconds + sending, idle + resting
            if gauge:
                # Large grammars fragment the heap, up to a level that the warm-up must reach.
                for again in range(3 if part < WARM_PARTS else 1):
                    await load.harsh.settle(f"{part}x{again}")
                memory.append(gauge.megabytes(server))
        watching.cancel()
    print(f"\n{count} requests at {count / seconds:.0f} a second; capacity is {rate:.1f}")
    print(dict(by_ending(load.endings - before)), load.harsh.done.total(), "harsh")
    print(
        f"Cores {1 - idle / seconds:.0%} busy; all processes together peaked at {max(peaks):.0f} MB"
    )
    return load, memory, count / seconds / rate


def by_ending(endings):
    return Counter(ending for _, ending in endings.elements())


def soak(model, count, times=OVERLOAD, gauge=None):
    cookbook = recipes(model, count // 100)
    with launched([HEADRACE, "serve", model, *FLAGS], env=gauge and gauge.environment) as server:
        triton = Triton(server.ports)
        load, memory, times_capacity = asyncio.run(overload(server, cookbook, count, times, gauge))
        wait_for(triton.is_idle)
        endings, seen = load.endings, by_ending(load.endings)
        assert load.harsh.done.keys() == set(KINDS)
        assert seen.total() == count + count // 100
        assert seen["refused"] > count / 2 and len(seen) == 5
        assert all(endings[way, "completed"] and endings[way, "refused"] for way in WAYS)
        # Of a request whose client left, only the engine knows how it ended.
        for ending in ("completed", "refused", "timed out"):
            counted = triton.metric(f"requests_{ending.replace(' ', '_')}_total")
            fewest = seen[ending] - load.refused_by_triton * (ending == "refused")
            assert fewest <= counted <= seen[ending] + seen["left"] + load.harsh.tries, ending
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


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("size", SIZES)
def test_a_long_soak_leaves_memory_flat(size, tmp_path, tmp_path_factory):
    gauge, grown = Gauge(tmp_path_factory.mktemp("gauge")), {}
    memory, times_capacity = soak(model_of(size, tmp_path), 50_000, TIMES_CAPACITY[size], gauge)
    assert times_capacity > 0.95 * OVERLOAD, "the client fell behind; run it on a quiet machine"
    for name in memory[0]:
        sizes = [each[name] for each in memory]
        print(f"{name:22} MB:", *(f"{size:6.1f}" for size in sizes))
        # The allocator keeps a large request's buffers for a while, but a leak lifts every figure.
        grown[name] = min(sizes[-2:]) - max(sizes[:WARM_PARTS])
    # 150 bytes for each request would be more.
    assert max(grown.values()) < 5, grown
