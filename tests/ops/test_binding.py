"""Whatever Python passes, the native module refuses it or stays within its memory.

A wild access ends the process. A near one shows under scripts/sanitize.sh.
"""

import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from headrace.ops.cpu.backend import instruction_sets
from headrace.ops.cpu.native import native

EDGES = [-(2**63), -(2**31), -1, 0, 1, 15, 16, 17, 63, 64, 65, 2**30 - 1, 2**31 - 1, 2**52, 2**64]
REALS = [0.0, -1.0, 1e-45, 1e38, float("inf"), -float("inf"), float("nan")]
F32, INT8 = "float32", "int8"
ONE_TOKEN = ([0], [(0, 0, 1, [(0, 0)], [1.0])], np.zeros((1, 1, 1), np.int32), [])


def misaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:]
    memory[:] = array.reshape(-1).view(np.uint8)
    return memory.view(array.dtype).reshape(array.shape)


class Caller:
    """Makes calls that would be right, but for an argument now and then."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.outcomes = Counter()

    def __call__(self, function, *arguments):
        name = function.__name__
        for _ in range(8):
            with suppress(ValueError, TypeError, MemoryError):
                self.outcomes[name, "tried"] += 1
                function(*self.spoiled(list(arguments), keep_length=True))
                self.outcomes[name, "taken"] += 1
        return function(*arguments)

    def spoiled(self, value, keep_length=False):
        rng = self.rng
        if isinstance(value, list | tuple) and value:
            if not keep_length and rng.random() < 0.15:
                return rng.choice([value[:-1], value * 2, []])
            at = rng.randrange(len(value))
            return [*value[:at], self.spoiled(value[at]), *value[at + 1 :]]
        if isinstance(value, np.ndarray):
            changed = value.copy()
            wrong = rng.choice(REALS if value.dtype.kind == "f" else EDGES[1:-2])
            changed.flat[rng.randrange(value.size)] = np.array(wrong).astype(value.dtype)
            cut = [value[:-1].copy(), value[..., :-1].copy(), value[:0], value[0]]
            odd = [value.T, value[::-1], value[..., ::2], value.astype(float), misaligned(value)]
            return rng.choice([changed] * 4 + cut + odd + [None])
        if isinstance(value, float):
            return rng.choice(REALS)
        if isinstance(value, str):
            return rng.choice(
                ["float32", "bfloat16", "bfloat16_pairs", "float32_as_int12", "int8", "int4", "", 5]
            )
        if isinstance(value, int):
            return rng.choice([value - 1, value + 1, value * 2, rng.choice(EDGES)])
        return None

    def assert_both_took_and_refused(self, *names):
        for name in names:
            assert 0 < self.outcomes[name, "taken"] < self.outcomes[name, "tried"], name


@pytest.fixture(scope="module", params=instruction_sets())
def processor(request):
    return native.Processor(request.param, 2)


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def matrix(processor, outputs, inputs):
    return processor.pack(floats(outputs, inputs).view(np.uint8), F32, inputs, None, None)


def test_packing_and_quantizing(processor):
    call = Caller(0)
    for _ in range(60):
        outputs, inputs = call.rng.randint(1, 70), call.rng.randint(1, 140)
        weights = floats(outputs, inputs).view(np.uint8)
        kind, size, width = call.rng.choice(
            [(INT8, 64, 64), ("int8_rotated", 64, 64), ("int4", 32, 16)]
        )
        groups = -(-inputs // size)
        codes = np.zeros((outputs, groups * width), np.uint8)
        scales = np.zeros((outputs, groups * 2), np.uint8)
        call(
            processor.pack,
            weights,
            call.rng.choice([F32, "float32_as_int12"]),
            inputs,
            None,
            floats(outputs),
        )
        call(processor.quantize, weights, F32, inputs, kind, codes, scales)
        call(processor.pack, codes, kind, inputs, scales, floats(outputs))
    call.assert_both_took_and_refused("pack", "quantize")


def test_sampling(processor):
    call = Caller(1)
    for _ in range(80):
        rows, width = call.rng.randint(1, 4), call.rng.randint(1, 70)
        logits = floats(rows, width)
        tokens = call(processor.sample, logits, [(0.7, 5, 0.9, 0.01, 0.5)] * rows)
        assert all(0 <= token < width for token in tokens)
        call(processor.log_softmax, logits, [rows - 1, 0], floats(2, width))
    call.assert_both_took_and_refused("sample", "log_softmax")


def test_batches(processor):
    call = Caller(2)
    rng = call.rng
    for _ in range(60):
        dim, blocks, tokens = 2 * rng.randint(1, 12), rng.randint(1, 9), rng.randint(1, 40)
        program = native.Program(processor, tokens + 1, 2)
        learned = rng.choice([None, matrix(processor, 160, 4 * dim)])
        first_id = rng.choice([None, 3, -(2**31), 2**31 - 1])
        qkv = program.embed(matrix(processor, 9, 4 * dim), learned, 1.0, first_id)
        rotation = program.rotation([0.5] * (dim // 2), 1.0, 0)
        for group in range(2):
            cache = processor.kv_cache(rng.choice([F32, "int16", INT8]), group, blocks, 1, dim)
            program.rotate_and_store(qkv, rotation, cache)
            program.pause(program.select_outputs(program.attention(qkv, rotation, cache, 1.0)), 0)
        keeps = [(rng.choice([0, 1, 20, 70]), rng.choice([0, 4])) for _ in range(2)]
        spans = [(1, rng.randrange(120), tokens, keeps, [1.0]), (0, 0, 1, keeps, [2.0])]
        tables = np.array(rng.choices(range(blocks), k=40), np.int32).reshape(2, 2, 10)
        for _ in range(4):
            call(program.run, [8] * (tokens + 1), spans, tables, [0, tokens], lambda *_: None)
    call.assert_both_took_and_refused("run")


def test_ops_in_any_order_on_any_buffers(processor):
    rng, taken, refused = random.Random(3), set(), set()
    widths = [1, 4, 8, 12, 16, 33]
    matrices = [matrix(processor, outputs, inputs) for outputs in widths for inputs in widths]
    norms = [native.Norm([1.0] * n, [0.0] * m, 1e-5, True) for n in widths for m in (0, 4)]
    caches = [
        processor.kv_cache("int16", 0, 1, *shape) for shape in [(1, 4), (2, 1), (1, 11), (2, 2)]
    ]
    caches += [processor.kv_cache(f"latent_float{bits}", 0, 1, 1, 4) for bits in (16, 32)]
    states = [native.StateCache(0, 1, 1, 2, 2, 2, 1), native.StateCache(0, 1, 1, 2, 1, 1, 2)]
    runs = [
        [],
        *([(first, 2, step)] for first in (-1, 0, 1, 4, 2**31 - 1) for step in (0, 1, 2**30)),
    ]
    routings = [
        native.Routing(top_k, True, sigmoid, groups, 1, 1.0, [0.5] * count, [])
        for top_k in (-1, 1, 2, 5)
        for sigmoid, groups, count in [(False, 1, 0), (True, 2, 4), (True, 0, 0), (False, 1, 3)]
    ]
    ups = [[matrix(processor, 8, 4)] * count for count in (0, 1, 4, 4)] + [matrices[:4]]
    downs = [[matrix(processor, 12, 4)] * count for count in (1, 4, 4)] + [[None] * 4]
    slots = native.adapter_slots(1, [(4, 4), (12, 4), (8, 12)])
    sites = [None] * 6 + [native.AdaptedSite(slots, site, 0) for site in (-1, 0, 1, 2, 3)]
    foreign = native.Program(processor, 1, 1).buffer(12)
    for _ in range(20):
        program = native.Program(processor, 3, 1)
        rows = [foreign, None, *(program.buffer(n, each) for n in widths for each in (False, True))]
        choices = {
            "buffer": [EDGES[:11]],
            "embed": [matrices, [None, *matrices], REALS, [None, *EDGES]],
            "linear": [
                rows,
                [[], *([each] for each in matrices), matrices[:1] * 2],
                [None, *native.Activation],
                sites,
            ],
            "add_norm": [[None, *rows], rows, norms],
            "activate": [rows, [*native.Activation, 2], [False, True]],
            "select_outputs": [rows],
            "add_gated": [rows, rows, rows, REALS],
            "linear_by_head": [rows, ups + downs],
            "soft_cap": [rows, REALS],
            "gather": [[[], rows[:1], rows[2:3], rows[2:6], rows[2:12:2]], runs],
            "attend_outputs": [rows[:8], rows[:8], caches, REALS],
            "gated_delta": [
                rows[6:10:2],
                rows[4:6],
                [[0.5] * 8] * 5 + [[]],
                *[[[0.5] * 2] * 5 + [[]]] * 2,
                [norms[0], *[native.Norm([1.0] * 2, [], 1e-5, True)] * 3],
                states,
            ],
            "mix_experts": [
                rows[:10],
                rows[:6],
                ups,
                downs,
                routings,
                [*native.Activation],
            ],
            "pause": [rows, EDGES],
            "norm_heads": [
                rows,
                [[(count, norm)] * 2 for count in (-1, 1, 2**30) for norm in norms],
            ],
            "rotation": [[[], [1.0], REALS[-2:]], REALS, [None, 0, -1, 2**31 - 1]],
            "rotate_and_store": [rows, [None, *rows[:8]], caches],
            "attention": [rows, [None, *rows[:8]], caches, REALS, [[], [1.0], [1.0] * 2]],
        }
        for name in rng.choices([*choices], k=1200):
            try:
                result = getattr(program, name)(*map(rng.choice, choices[name]))
            except (ValueError, TypeError):
                refused.add(name)
            else:
                taken.add(name)
                rows += [result] if result and rng.random() < 0.2 else []
        spans = [(0, 0, 1, [(0, 0)], [1.0])] * 3
        program.run([0, 0, 0], spans, ONE_TOKEN[2], [2], lambda *_: None)
    assert taken == refused == set(choices)


def test_sizes_that_would_overflow_are_refused(processor):
    wide, one_head = native.Program(processor, 1, 1), processor.kv_cache("int16", 0, 1, 1, 1)
    for make, message in [
        (lambda: native.Processor("portable", 2**31 - 1), "threads"),
        (lambda: native.Program(processor, 2**31 - 1, 1), "too many rows"),
        (lambda: native.Program(processor, 2**20, 1).buffer(2**22), "too large"),
        (lambda: processor.block_bytes(F32, -1, 8), "heads"),
        (lambda: wide.attention(wide.buffer(2**27), None, one_head, 1.0), "too many heads"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_very_many_narrow_rows_are_multiplied(processor):
    rows = 100_000
    program = native.Program(processor, rows, 1)
    x = program.buffer(1)
    program.array(x)[:] = floats(rows, 1)
    y = program.linear(x, [matrix(processor, 1, 1)])
    program.run([0] * rows, [(0, 0, rows, [], [1.0])], np.zeros((0, 1, 1), np.int32), [], None)
    np.testing.assert_array_equal(program.array(y), floats(rows, 1) * floats(1, 1))


def test_weights_may_start_at_any_byte(processor):
    weights = floats(1, 40)
    program = native.Program(processor, 1, 1)
    table = processor.pack(misaligned(weights).view(np.uint8), F32, 40, None, None)
    embedded = program.embed(table, None, 1.0, None)
    program.run(*ONE_TOKEN, None)
    np.testing.assert_array_equal(program.array(embedded), weights)


def test_a_pause_may_use_the_processor_but_not_change_the_program(processor):
    program, tokens = native.Program(processor, 1, 1), []
    x = program.buffer(1)
    program.pause(x, 0)
    greedy = (np.array([[0, 1]], np.float32), [(0.0, 0, 1.0, 0.0, 0.0)])
    with pytest.raises(ValueError, match="needs a function"):
        program.run(*ONE_TOKEN, None)
    with pytest.raises(ValueError, match="takes no more ops"):
        program.run(*ONE_TOKEN, lambda *_: program.pause(x, 1))
    program.run(*ONE_TOKEN, lambda *_: tokens.extend(processor.sample(*greedy)))
    assert tokens == [1]


def test_an_adapter_must_fit_its_sites_and_its_weights(processor):
    slots, weights = native.adapter_slots(2, [(40, 20)]), np.zeros(4 * 4 * (32 + 64), np.uint8)

    def fill(slot=1, adapter_id=1, update=(0, 0, 2, 4), data=weights):
        processor.fill_slot(slots, slot, adapter_id, [update], [1.0], data, False)

    fill()
    updates = [(1, 0, 2, 4), (0, 1, 2, 4), (0, -1, 2, 4), (0, 0, 0, 4), (0, 0, 1, 3), (0, 0, 2, 8)]
    for wrong in [
        {"slot": 2},
        {"adapter_id": 0},
        {"data": weights[4:]},
        *({"update": u} for u in updates),
    ]:
        with pytest.raises(ValueError):
            fill(**wrong)
