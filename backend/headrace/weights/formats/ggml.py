"""The quantized types in GGUF files. Each function takes bytes as [rows, blocks, a block's]."""

from collections.abc import Callable

import numpy as np

from headrace.ops.grouped import INTEGERS, UNEVEN4, Array, GroupedRows, Scheme


def _half(raw: Array, at: int) -> Array:
    return np.ascontiguousarray(raw[..., at : at + 2]).view(np.float16)[..., 0]


def _fields(raw: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes gives its lowest `bits` first, then the next."""
    runs = np.ascontiguousarray(raw).reshape(len(raw), -1, run)
    fields = [runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    in_turn: Array = np.stack(fields, 2)
    return in_turn.reshape(len(raw), -1)


def _five_bits(raw: Array) -> Array:
    fifth = np.unpackbits(raw[..., :4].reshape(len(raw), -1), 1, bitorder="little")
    codes: Array = _fields(raw[..., 4:], 4, 16) | fifth << 4
    return codes


def _signed(factors: Array, zero: int = 0) -> Array:
    return factors.reshape(len(factors), -1).view(np.int8) - np.int8(zero)


def _q4_0(raw: Array) -> GroupedRows:
    return GroupedRows(_fields(raw[..., 2:], 4, 16), _half(raw, 0))


def _q4_1(raw: Array) -> GroupedRows:
    return GroupedRows(_fields(raw[..., 4:], 4, 16), _half(raw, 0), _half(raw, 2))


def _q5_0(raw: Array) -> GroupedRows:
    return GroupedRows(_five_bits(raw[..., 2:]), _half(raw, 0))


def _q5_1(raw: Array) -> GroupedRows:
    return GroupedRows(_five_bits(raw[..., 4:]), _half(raw, 0), _half(raw, 2))


def _q8_0(raw: Array) -> GroupedRows:
    return GroupedRows(raw[..., 2:].reshape(len(raw), -1) ^ 0x80, _half(raw, 0))


def _q2_k(raw: Array) -> GroupedRows:
    factors = _signed(raw[..., :16] & 15), _signed(raw[..., :16] >> 4)
    return GroupedRows(_fields(raw[..., 16:80], 2, 32), _half(raw, 80), -_half(raw, 82), *factors)


def _q3_k(raw: Array) -> GroupedRows:
    codes = _fields(raw[..., 32:96], 2, 32) | _fields(raw[..., :32], 1, 32) << 2
    factors = _fields(raw[..., 96:104], 4, 8) | _fields(raw[..., 104:108], 2, 4) << 4
    return GroupedRows(codes, _half(raw, 108), None, _signed(factors, 32))


def _with_six_bit_factors(raw: Array, codes: Array) -> GroupedRows:
    """Four of each kind have a byte's low bits. The rest have its high bits, and half of a byte."""
    scales, minimums, halves = raw[..., 4:8], raw[..., 8:12], raw[..., 12:16]
    factors = (
        _signed(np.concatenate([own & 63, low | own >> 6 << 4], -1))
        for own, low in ((scales, halves & 15), (minimums, halves >> 4))
    )
    return GroupedRows(codes, _half(raw, 0), -_half(raw, 2), *factors)


def _q4_k(raw: Array) -> GroupedRows:
    return _with_six_bit_factors(raw, _fields(raw[..., 16:], 4, 32))


def _q5_k(raw: Array) -> GroupedRows:
    codes = _fields(raw[..., 48:], 4, 32) | _fields(raw[..., 16:48], 1, 32) << 4
    return _with_six_bit_factors(raw, codes)


def _q6_k(raw: Array) -> GroupedRows:
    codes = _fields(raw[..., :128], 4, 64) | _fields(raw[..., 128:192], 2, 32) << 4
    return GroupedRows(codes, _half(raw, 208), None, _signed(raw[..., 192:208].copy()))


def _iq4_xs(raw: Array) -> GroupedRows:
    factors = _fields(raw[..., 4:8], 4, 1) | _fields(raw[..., 2:4], 2, 1) << 4
    return GroupedRows(_fields(raw[..., 8:], 4, 16), _half(raw, 0), None, _signed(factors, 32))


DECODERS: dict[str, tuple[Scheme, Callable[[Array], GroupedRows]]] = {
    "Q4_0": (Scheme(INTEGERS[4], "float16"), _q4_0),
    "Q4_1": (Scheme(INTEGERS[4], "float16", "minimums"), _q4_1),
    "Q5_0": (Scheme(INTEGERS[5], "float16"), _q5_0),
    "Q5_1": (Scheme(INTEGERS[5], "float16", "minimums"), _q5_1),
    "Q8_0": (Scheme(INTEGERS[8], "float16"), _q8_0),
    "Q2_K": (Scheme(INTEGERS[2], "float16", "minimums", True), _q2_k),
    "Q3_K": (Scheme(INTEGERS[3], "float16", "none", True), _q3_k),
    "Q4_K": (Scheme(INTEGERS[4], "float16", "minimums", True), _q4_k),
    "Q5_K": (Scheme(INTEGERS[5], "float16", "minimums", True), _q5_k),
    "Q6_K": (Scheme(INTEGERS[6], "float16", "none", True), _q6_k),
    "IQ4_NL": (Scheme(UNEVEN4, "float16"), _q4_0),
    "IQ4_XS": (Scheme(UNEVEN4, "float16", "none", True), _iq4_xs),
}
