"""With several gateway processes, the first keeps the stored responses, and the others ask it."""

import threading
from multiprocessing.managers import BaseManager
from typing import Any, cast

from headrace.gateway.apis.response_store import ResponseStore
from headrace.gateway.settings import SharedStore


class _Manager(BaseManager):
    store: Any


def response_store(shared: SharedStore | None) -> ResponseStore:
    own = ResponseStore()
    if shared is None:
        return own
    _Manager.register("store", lambda: own)
    # In Linux's abstract namespace, so it leaves no file behind.
    manager = _Manager(f"\0headrace-store-{shared.name}", shared.key.encode())
    if shared.is_here:
        threading.Thread(target=manager.get_server().serve_forever, daemon=True).start()
        return own
    manager.connect()
    return cast(ResponseStore, manager.store())
