"""The detokenizer's messages to the engine. On a thread, since the engine may be busy."""

import threading
from concurrent.futures import ThreadPoolExecutor

from headrace.triton_models.transport.asking import ask_to_cancel, send_receipt


class EngineSignals:
    """Whatever gathers while one message travels goes in the next."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "headrace-signals")
        self._lock = threading.Lock()
        self._calls: set[str] = set()
        self._receipt = 0

    def cancel(self, call: str) -> None:
        with self._lock:
            self._calls.add(call)
        self._thread.submit(self._run)

    def confirm(self, receipt: int) -> None:
        with self._lock:
            self._receipt = receipt
        self._thread.submit(self._run)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self) -> None:
        with self._lock:
            calls, receipt = self._calls, self._receipt
            self._calls, self._receipt = set(), 0
        if calls:
            ask_to_cancel(self._engine, calls)
        if receipt:
            send_receipt(self._engine, receipt)
