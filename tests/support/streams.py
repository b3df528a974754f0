"""Open streams on each of the three ways in, read to their end on threads."""

import http.client
import json
import threading
from concurrent.futures import Future

from headrace_client import ClientError

ROUTES = ("grpc", "http", "openai")


def _texts(triton, route, fields):
    """Raises ClientError for any end but a proper one."""
    if route == "grpc":
        with triton.client.stream("count", **fields) as stream:
            yield from (piece.text for piece in stream)
        return
    path = "/v1/completions" if route == "openai" else "/v2/models/ensemble/generate_stream"
    body = {"prompt" if route == "openai" else "text_input": "count", "stream": True, **fields}
    try:
        with triton.http(route, path, body) as response:
            reason = None
            for line in filter(bytes.strip, response):
                if line.strip() == b"data: [DONE]":
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise ClientError(str(event["error"]))
                choice = event.get("choices", [event])[0]
                reason = choice["finish_reason"]
                yield choice["text" if route == "openai" else "text_output"]
            if not reason:
                raise ClientError("the stream was cut off")
    except (OSError, http.client.HTTPException) as error:
        raise ClientError(repr(error)) from None


def open_stream(triton, route, **fields):
    """Returns after the first piece. The future gives the whole text, or the error."""
    pieces, outcome = _texts(triton, route, {"temperature": 0, **fields}), Future()
    first = next(pieces)

    def read():
        try:
            outcome.set_result(first + "".join(pieces))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return outcome
