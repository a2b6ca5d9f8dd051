"""The decorator that every command uses, which connects to the server and turns errors into exit codes."""

import asyncio
import functools
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

import click

from deviceapi.errors import (
    ApiError,
    Conflict,
    DeadlineExceeded,
    FailedPrecondition,
    Forbidden,
    NotFound,
    Unavailable,
)
from deviceapi.internal.runtime.text import printable
from deviceapi_client import Clientset
from deviceapi_client._ctl.fleet_session import FleetSession
from deviceapi_client._ctl.session import Options, Session

EXIT_CODES: dict[type[ApiError], int] = {
    NotFound: 3,
    DeadlineExceeded: 4,
    Unavailable: 5,
    Conflict: 6,
    FailedPrecondition: 7,
    Forbidden: 7,
}


def command(run: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Runs an async command with an open Session, and turns its errors into one line and an exit code."""

    @functools.wraps(run)
    @click.pass_obj
    def invoke(options: Options, /, **arguments: Any) -> None:
        async def connected() -> int | None:
            if options.cluster:
                kubeconfig, context = options.cluster
                clientset = Clientset.for_cluster(
                    kubeconfig=kubeconfig, context=context, timeout=options.timeout, user_agent=user_agent()
                )
            else:
                clientset = Clientset(options.target, timeout=options.timeout, user_agent=user_agent())
            async with clientset:
                if not options.cluster:
                    return await run(Session(clientset, options), **arguments)
                session = FleetSession(clientset, options)
                await session.check_node()
                return await run(session, **arguments)

        try:
            code = asyncio.run(connected())
        except ApiError as error:
            click.echo(f"device-ctl: {printable(str(error))}", err=True)
            code = next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1)
        except KeyboardInterrupt:
            code = 130
        raise SystemExit(code or 0)

    return invoke


def user_agent() -> str:
    """Returns a user agent with the user's name, so that the event history shows who cordoned a GPU."""
    user = os.environ.get("SUDO_USER") or os.environ.get("USER", "")
    return f"device-ctl ({user})" if re.fullmatch(r"[\w.@-]{1,64}", user, re.ASCII) else "device-ctl"
