"""The gateway's part of a request's story: its span, and a line if it went no further."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.gateway.exchange import Exchange
from headrace.gateway.settings import Settings
from headrace.system.request_log import Entry, RequestLog
from headrace.system.tracing import Tracer

_OUTCOMES = {429: "overloaded", 500: "error", 502: "error", 503: "unavailable", 504: "timeout"}


class GatewayReports:
    def __init__(self, settings: Settings) -> None:
        self._log = RequestLog(settings.request_log)
        endpoint = settings.otlp_traces_endpoint
        self._tracer = Tracer(endpoint) if endpoint else None

    @contextmanager
    def of(self, exchange: Exchange, route: str) -> Iterator[None]:
        """`route` is our own name for it, since a path is the user's text."""
        tracer, origin = self._tracer, exchange.origin
        if tracer:
            span = tracer.start(f"POST {route}", origin.traceparent, time.monotonic(), serves=True)
            exchange.origin = origin._replace(traceparent=tracer.traceparent_of(span))
        try:
            yield
        finally:
            if status := exchange.own_refusal:
                self._log.add(Entry(origin.id, exchange.model, _OUTCOMES.get(status, "refused")))
            elif exchange.response is None and not exchange.is_passed_on:
                self._log.add(Entry(origin.id, exchange.model, "cancelled"))
            if tracer:
                status = 499 if exchange.response is None else exchange.response.status
                attributes = {"http.route": route, "http.response.status_code": status}
                attributes |= {"http.request.method": "POST", "gen_ai.request.id": origin.id}
                tracer.end(span, time.monotonic(), attributes, status >= 500)

    def close(self) -> None:
        self._log.close()
        if self._tracer:
            self._tracer.close()
