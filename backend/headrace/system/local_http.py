"""Asks one of our own servers."""

from urllib.request import ProxyHandler, build_opener

# A proxy that the environment names is not for these.
_OPENER = build_opener(ProxyHandler({}))


def get(address: str, path: str, seconds: float) -> str:
    """Raises OSError, also for a status that is not 2xx."""
    with _OPENER.open(f"http://{address}{path}", timeout=seconds) as answer:
        return str(answer.read().decode())
