"""Clients for a Headrace server, sync and asyncio, over Triton's gRPC endpoint."""

from headrace_client.aio import AsyncClient, AsyncStream
from headrace_client.sync import Client, Stream
from headrace_client.wire import DEFAULT_URL, ClientError, Completion

__all__ = [
    "DEFAULT_URL",
    "AsyncClient",
    "AsyncStream",
    "Client",
    "ClientError",
    "Completion",
    "Stream",
]
