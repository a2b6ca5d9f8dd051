"""The `device-ctl` command."""

import click
from click.core import ParameterSource
from click.shell_completion import get_completion_class

from deviceapi.internal.addresses import DEFAULT_TARGET, TARGET_VARIABLE
from deviceapi.internal.durations import seconds
from deviceapi_client._ctl.apply import apply, delete
from deviceapi_client._ctl.describe import describe, topology
from deviceapi_client._ctl.doctor import doctor
from deviceapi_client._ctl.events import events
from deviceapi_client._ctl.get import get, wait
from deviceapi_client._ctl.service import clear, cordon, release, uncordon
from deviceapi_client._ctl.session import Options
from deviceapi_client._ctl.top import top

# It may open the driver afresh, for which the server allows 180 s.
_CLEAR_SECONDS = 200.0


@click.group(
    commands=[get, describe, events, top, wait, cordon, uncordon, clear, release, topology, apply, delete, doctor],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 1 invalid input or a failed check, 2 wrong usage, 3 not found, 4 timed out, 5 no server, "
    "6 conflict, 7 refused.",
)
@click.option(
    "--target", metavar="ADDRESS", help=f"The server's socket. [default: ${TARGET_VARIABLE}, or {DEFAULT_TARGET}]"
)
@click.option(
    "--request-timeout", type=seconds, default="30s", show_default=True, help="For each call. clear's default is 200s."
)
@click.option(
    "--kind", "kinds", multiple=True, metavar="PACKAGE", help="Also know the kinds that device-codegen wrote there."
)
@click.version_option(package_name="node-device-api", message="%(prog)s %(version)s")
@click.pass_context
def main(context: click.Context, target: str | None, request_timeout: float, kinds: tuple[str, ...]) -> None:
    """See and steer this node's GPUs."""
    if (
        context.invoked_subcommand == "clear"
        and context.get_parameter_source("request_timeout") is ParameterSource.DEFAULT
    ):
        request_timeout = _CLEAR_SECONDS
    context.obj = Options(target, request_timeout, kinds)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    For bash: source <(device-ctl completion bash)
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(main, {}, "device-ctl", "_DEVICE_CTL_COMPLETE").source())
