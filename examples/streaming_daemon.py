"""Prints every change from a raw watch, with an interceptor that logs each call. An informer does this loop for you."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from google.protobuf.message import Message

from deviceapi.conditions import is_condition_true
from deviceapi.errors import Expired, Unavailable
from deviceapi_client import Call, Clientset, Interceptor

log = logging.getLogger("daemon")


class CallLogger(Interceptor):
    """Logs how long each call takes, and the start of each watch."""

    async def unary(self, call: Call, proceed: Callable[[Call], Awaitable[Message]]) -> Message:
        started = time.monotonic()
        try:
            return await proceed(call)
        finally:
            log.info("%s %s took %.1f ms", call.verb, call.kind, (time.monotonic() - started) * 1000)

    async def stream(self, call: Call, proceed: Callable[[Call], AsyncIterator[Message]]) -> AsyncIterator[Message]:
        log.info("watching %s", call.kind)
        async for message in proceed(call):
            yield message


async def main() -> None:
    async with Clientset(user_agent="streaming-daemon", interceptors=[CallLogger()]) as clientset:
        gpus = clientset.device_v1alpha1.gpus
        version = ""
        while True:
            try:
                if not version:
                    listed = await gpus.list()
                    version = listed.metadata.resource_version
                    print(f"{len(listed.items)} GPUs", flush=True)
                async with gpus.watch(resource_version=version) as events:
                    async for event in events:
                        gpu = event.object
                        version = events.resource_version
                        print(event.type, gpu.metadata.name, "ready:", is_condition_true(gpu, "Ready"), flush=True)
            except Expired:
                version = ""
            except Unavailable as error:
                log.warning("%s", error)
                await asyncio.sleep(1)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
