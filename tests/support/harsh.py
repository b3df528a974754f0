"""Requests that a bare Triton 2.51 misreads, dies of, or holds without end."""

import gzip
import json

from headrace import request_limits

GENERATE = "/v2/models/ensemble/generate"
INFER = "/v2/models/ensemble_unary/infer"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
GZIP = {"Content-Encoding": "gzip"}


def tensor(name, datatype, data, shape=(1, 1), **more):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


def infer_body(*tensors, **more):
    return json.dumps(
        {"inputs": [tensor("text_input", "BYTES", ["count"]), *tensors], **more}
    ).encode()


def generate_body(**fields):
    return json.dumps({"text_input": "count", "max_tokens": 1, **fields}).encode()


def many_patterns(seed, count=3000):
    properties = {
        f"k{n}": {"type": "string", "pattern": f"^{seed}a{n}[a-z]+$"} for n in range(count)
    }
    return json.dumps({"type": "object", "properties": properties, "additionalProperties": False})


_DEEP = b"[" * 200_000 + b"]" * 200_000
# A path, a body and headers; then the status and a part of the error that they must get.
REFUSED = {
    "deep": (GENERATE, b'{"text_input": %s}' % _DEEP, {}, 400, "nested over 128 levels"),
    "just too deep": (GENERATE, b'{"x": %s}' % _DEEP[199_872:-199_872], {}, 400, "129 levels"),
    "deep infer": (INFER, b'{"inputs": %s}' % _DEEP, {}, 400, "nested over"),
    "deep elsewhere": ("/v2/repository/index", _DEEP, {}, 400, "nested over"),
    "a bomb": (GENERATE, gzip.compress(bytes(request_limits.BODY.most + 1)), GZIP, 413, "32 MiB"),
    "not gzip": (GENERATE, generate_body(), GZIP, 400, "Content-Encoding"),
    "a count that wraps": (
        GENERATE,
        generate_body(max_tokens=2**32 + 1),
        {},
        400,
        "max_tokens is 42",
    ),
    "an id that wraps": (GENERATE, b'{"input_ids": [[4294967301]]}', {}, 400, "input_ids is 42"),
    "among parameters": (GENERATE, generate_body(parameters={"top_k": 2**32}), {}, 400, "top_k is"),
    "parameters as text": (GENERATE, generate_body(parameters="x"), {}, 400, "parameters is 'x'"),
    "an unknown list": (GENERATE, generate_body(stop=["x"]), {}, 400, "the key 'stop' is"),
    "a negative seed": (GENERATE, generate_body(seed=-1), {}, 400, "seed is -1"),
    "in a tensor": (INFER, infer_body(tensor("top_k", "INT32", [2**32])), {}, 400, "top_k is 42"),
    "a huge shape": (
        INFER,
        infer_body(tensor("stop_token_ids", "INT32", [1], (1, 2**31 - 1))),
        {},
        400,
        "stop_token_ids has 1 values",
    ),
    "absent bytes": (
        INFER,
        infer_body(tensor("top_k", "INT32", [], parameters={"binary_data_size": 2**40})),
        {},
        400,
        "binary_data_size of top_k",
    ),
    "a wrong length": (
        INFER,
        infer_body(),
        {"Inference-Header-Content-Length": "-5"},
        400,
        "Length",
    ),
}
