"""Runs every kernel on seeded inputs with nothing but numpy: native_results.py LIBRARY RESULTS"""

import importlib.util
import sys

import numpy as np

FLOATS = ("float32", "float16", "bfloat16", "bfloat16_as_int12")
GROUPS = {"int8": (64, 8), "int8_rotated": (64, 8), "int4": (32, 4)}
# Each with the inputs that share a factor.
CODES = {
    "codes2": 16,
    "codes3": 16,
    "codes4": 32,
    "codes5": 32,
    "codes6": 16,
    "codes8": 32,
    "uneven4": 32,
    "float4": 32,
}
ROWS, INPUTS, GROUPED_INPUTS, OUTPUTS = 45, 300, 320, 128
TABLE = np.arange(40, dtype=np.int32).reshape(1, 1, -1)


def normal(*shape):
    return np.random.RandomState(sum(shape)).standard_normal(shape).astype(np.float32)


def packed(processor, kind):
    weights = normal(OUTPUTS, INPUTS) / 16
    if kind in GROUPS:
        group, bits = GROUPS[kind]
        groups = -(-INPUTS // group)
        codes = np.empty((OUTPUTS, groups * group * bits // 8), np.uint8)
        scales = np.empty((OUTPUTS, 2 * groups), np.uint8)
        processor.quantize(weights.view(np.uint8), "float32", INPUTS, kind, codes, scales)
        return processor.pack(codes, kind, INPUTS, scales, normal(OUTPUTS))
    if kind.startswith("bfloat16"):
        weights = (weights.view(np.uint32) >> 16).astype(np.uint16)
    stored = weights.astype(np.float16) if kind == "float16" else weights
    return processor.pack(stored.view(np.uint8), kind, INPUTS, None, normal(OUTPUTS))


def grouped(native, processor, kind):
    name, shape = kind.partition("_")[0], (OUTPUTS, GROUPED_INPUTS)
    scaling = native.Scaling(native.Float.float16, 64, native.Shift.none, True)
    matrix = processor.grouped(kind, scaling, *shape, [], None)
    codes = np.random.RandomState(0).randint(min(2 ** int(name[-1]), 255), size=shape)
    scales = (normal(OUTPUTS, GROUPED_INPUTS // 64) / 1024).astype(np.float16)
    factors = (2 * normal(OUTPUTS, GROUPED_INPUTS // CODES.get(name, 32))).astype(np.int8)
    arrays = [codes.astype(np.uint8), scales.view(np.uint8), None, factors.view(np.uint8), None]
    processor.fill(matrix, 0, arrays)
    return matrix


def adapter_slots(native, processor):
    slots = native.adapter_slots(1, [(OUTPUTS, GROUPED_INPUTS)])
    weights = normal(8 * (GROUPED_INPUTS + 64)).astype(np.float16).view(np.uint8)
    processor.fill_slot(slots, 0, 1, [(0, 1, 2, 8)], [0.01], weights, True)
    return slots


def in_chunks(native, processor, x, op, chunk):
    program = native.Program(processor, chunk, 1)
    rows = program.buffer(x.shape[1])
    inputs, outputs, results = program.array(rows), program.array(op(program, rows)), []
    for start in range(0, len(x), chunk):
        count = len(part := x[start : start + chunk])
        inputs[:count] = part
        program.run([0] * count, [(0, start, count, [(0, 0)], [1.0])], TABLE, [], None)
        results.append(outputs[:count].copy())
    return np.concatenate(results)


def results_of(native, isa):
    processor = native.Processor(isa, 2)

    def whatever_the_chunks(x, op):
        whole, *others = (in_chunks(native, processor, x, op, chunk) for chunk in (len(x), 7, 1))
        assert all(np.array_equal(whole, other) for other in others)
        return whole

    for kind in (*FLOATS, *GROUPS):
        matrix = packed(processor, kind)
        yield (
            kind,
            whatever_the_chunks(
                normal(ROWS, INPUTS),
                lambda p, x, m=matrix: p.linear(x, [m], native.Activation.silu),
            ),
        )
    slots = adapter_slots(native, processor)
    for kind in (*CODES, *(f"{codes}_in_floats" for codes in (*CODES, "float8"))):
        parts, site = [grouped(native, processor, kind)], native.AdaptedSite(slots, 0, 0)
        # Whole numbers, which lose nothing to rounding, however many bits that has.
        x = np.sign(normal(ROWS, GROUPED_INPUTS))
        yield kind, whatever_the_chunks(x, lambda p, x, m=parts, s=site: p.linear(x, m, None, s))
    for kind in ("float32", "int16", "int8", "latent_float16"):

        def attend(program, qkv, kind=kind):
            cache = processor.kv_cache(kind, 0, TABLE.size, 1, 32)
            rotation = program.rotation([0.5**n for n in range(16)], 1.0, None)
            program.rotate_and_store(qkv, rotation, cache)
            return program.attention(qkv, rotation, cache, 0.2)

        yield f"{kind} cache", whatever_the_chunks(normal(530, 4 * 32), attend)

    def gated_delta(program, x):
        rows, gates = (program.gather([x], [run]) for run in [(0, 120, 1), (120, 4, 1)])
        cache, norm = (
            native.StateCache(0, TABLE.size, 1, 2, 20, 20, 4),
            native.Norm([1.0] * 20, [], 0.1, False),
        )
        return program.gated_delta(rows, gates, normal(320).tolist(), [-3, 0], [0, 1], norm, cache)

    yield "gated delta", whatever_the_chunks(normal(ROWS, 124), gated_delta)
    norm = native.Norm(normal(INPUTS).tolist(), [], 1e-5, False)
    yield "norm", whatever_the_chunks(normal(ROWS, INPUTS), lambda p, x: p.add_norm(None, x, norm))
    logits, logprobs = 3 * normal(2, 999), np.empty((2, 999), np.float32)
    processor.log_softmax(logits, [0, 1], logprobs)
    yield "log softmax", logprobs
    processor.allow_only(logits, [1], np.arange(128, dtype=np.uint8)[None])
    yield "mask", logits
    yield "sample", processor.sample(logits, [(0, 0, 1, 0, 0), (1, 50, 0.9, 0, 0.6)])


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sets = module.instruction_sets()
    results = {f"{isa}: {name}": each for isa in sets for name, each in results_of(module, isa)}
    np.savez(sys.argv[2], **results)
