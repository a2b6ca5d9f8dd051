"""What every command does first: connect, and work out which kinds and objects its arguments name."""

import asyncio
import functools
import importlib
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import click

from deviceapi.errors import (
    ApiError,
    Conflict,
    DeadlineExceeded,
    FailedPrecondition,
    Forbidden,
    Invalid,
    NotFound,
    Unavailable,
)
from deviceapi.internal.kind_packages import loading_kinds
from deviceapi.internal.text import printable, quote
from deviceapi.objects import Object
from deviceapi.v1alpha1 import AuxiliaryDevice, Event, Gpu, GpuNode
from deviceapi.wire.device_v1alpha1 import CheckList, RunChecksRequest
from deviceapi_client import Call, Clientset
from deviceapi_client._clients.history import find_events
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import Connected
from deviceapi_client._watches.waiting import wait_until

EXIT_CODES: dict[type[ApiError], int] = {
    NotFound: 3,
    DeadlineExceeded: 4,
    Unavailable: 5,
    Conflict: 6,
    FailedPrecondition: 7,
    Forbidden: 7,
}
_ALIASES: dict[type[Object], tuple[str, ...]] = {AuxiliaryDevice: ("aux",), GpuNode: ("node", "nodes")}


@dataclass
class Options:
    target: str | None
    timeout: float
    kind_modules: Sequence[str]


class Session(Connected):
    def __init__(self, clientset: Clientset, options: Options) -> None:
        super().__init__(clientset)
        self.clientset, self.options = clientset, options
        self.gpus = clientset.device_v1alpha1.gpus

    @functools.cached_property
    def kinds(self) -> list[type[Object]]:
        kinds: list[type[Object]] = [Gpu, AuxiliaryDevice, GpuNode]
        for name in self.options.kind_modules:
            with loading_kinds(name):
                members = vars(importlib.import_module(name)).values()
            kinds += [each for each in members if isinstance(each, type) and issubclass(each, Object)]
        return [*kinds, Event]  # Last, since a user may have a kind of that name.

    def kind(self, word: str) -> type[Object]:
        for kind in self.kinds:
            described = kind._kind
            aliases = _ALIASES.get(kind, ())
            if word.lower().replace("-", "") in (described.name.lower(), described.plural, *aliases):
                return kind
        raise Invalid(
            f"there is no kind {quote(word)}; the kinds are {', '.join(each._kind.plural for each in self.kinds)}"
        )

    def split(self, words: Sequence[str]) -> tuple[type[Object], list[str]]:
        """Reads `KIND [NAME...]` or `KIND/NAME...`."""
        if "/" not in words[0]:
            return self.kind(words[0]), list(words[1:])
        pairs = [word.partition("/") for word in words]
        if len({self.kind(kind) for kind, _, _ in pairs}) > 1:
            raise Invalid("name objects of one kind at a time")
        return self.kind(pairs[0][0]), [name for _, _, name in pairs]

    async def find(self, kind: type[Object], name: str, namespace: str = "") -> Any:
        """A discovered GPU also answers to its index, and to a start of its UUID that no other shares."""
        try:
            return await self.clientset.resource(kind, namespace).get(name)
        except NotFound:
            if kind is not Gpu:
                raise
        discovered = [gpu for gpu in (await self.gpus.list()).items if gpu.status.discovered]
        if re.fullmatch(r"[0-9]+", name):
            found = [gpu for gpu in discovered if str(gpu.status.hardware.index) == name]
        else:
            found = [gpu for gpu in discovered if gpu.metadata.name.lower().startswith(name.lower()) and len(name) > 4]
        if len(found) > 1:
            raise Invalid(
                f"{quote(name)} could be {' or '.join(gpu.metadata.name for gpu in found)}; give the whole UUID"
            )
        if not found:
            raise NotFound(f"there is no GPU {quote(name)}; 'device-ctl get gpus' lists them")
        return found[0]

    async def find_gpu(self, name: str) -> Gpu:
        gpu: Gpu = await self.find(Gpu, re.sub(r"^gpus?/", "", name))
        return gpu

    async def events(self, field_selector: str, since: float | None = None) -> list[Event]:
        return await find_events(self._connection, field_selector, since, None)

    async def wait_until(self, obj: Object, is_met: Callable[[Any], bool], goal: str, timeout: float) -> None:
        """Raises NotFound if the object, which the caller has seen, is gone."""
        await wait_until(Collection(self._connection, type(obj)), obj.key, is_met, goal, timeout, exists=True)

    async def run_checks(self) -> CheckList:
        call = Call(
            kind="the server",
            verb="checks",
            name="",
            method="/nvidia.nvsentinel.v1alpha1.DiagnosticsService/RunChecks",
            request=RunChecksRequest(),
            timeout=self.options.timeout,
        )
        return CheckList.FromString(await self._connection.transport().unary(call))


def command(run: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Runs an async command with an open Session, and turns its errors into one line and an exit code."""

    @functools.wraps(run)
    @click.pass_obj
    def invoke(options: Options, /, **arguments: Any) -> None:
        async def connected() -> int | None:
            async with Clientset(options.target, timeout=options.timeout, user_agent=_user_agent()) as clientset:
                return await run(Session(clientset, options), **arguments)

        try:
            code = asyncio.run(connected())
        except ApiError as error:
            click.echo(f"device-ctl: {printable(str(error))}", err=True)
            code = next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1)
        except KeyboardInterrupt:
            code = 130
        raise SystemExit(code or 0)

    return invoke


def _user_agent() -> str:
    """It names the person, so that the history says who cordoned a GPU."""
    user = os.environ.get("SUDO_USER") or os.environ.get("USER", "")
    return f"device-ctl ({user})" if re.fullmatch(r"[\w.@-]{1,64}", user, re.ASCII) else "device-ctl"


def reference(obj: Object) -> str:
    return f"{obj._kind.name.lower()}/{obj.metadata.name}"
