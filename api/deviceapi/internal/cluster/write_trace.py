"""Notes the writes that a reconcile makes through the `kubernetes` package, by aiohttp's client tracing."""

import contextlib

import aiohttp
import msgspec

from deviceapi.internal.runtime import write_log


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str


class _Object(msgspec.Struct):
    metadata: _Metadata


def write_trace() -> aiohttp.TraceConfig:
    trace = aiohttp.TraceConfig()
    trace.on_response_chunk_received.append(_note_response)
    return trace


async def _note_response(
    _: aiohttp.ClientSession, __: object, params: aiohttp.TraceResponseChunkReceivedParams
) -> None:
    """Despite the signal's name, aiohttp sends it once, with the whole body, in the task that reads the response."""
    if params.method == "GET" or write_log.current.get() is None:
        return
    if params.method == "DELETE":
        write_log.note_write(params.url.name, write_log.DELETED)
    with contextlib.suppress(msgspec.DecodeError):  # A refusal or an eviction answers with a Status, not an object.
        metadata = msgspec.json.decode(params.chunk, type=_Object).metadata
        write_log.note_write(metadata.name, metadata.resource_version)
