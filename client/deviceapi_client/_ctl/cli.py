"""The `device-ctl` command."""

import os
import re

import click
from click.core import ParameterSource
from click.shell_completion import get_completion_class

from deviceapi.internal.codec.durations import seconds
from deviceapi.internal.runtime.addresses import DEFAULT_TARGET, TARGET_VARIABLE
from deviceapi.internal.runtime.text import quote
from deviceapi_client._ctl.commands.apply import apply, delete
from deviceapi_client._ctl.commands.bundle import bundle
from deviceapi_client._ctl.commands.burn_in import burn_in
from deviceapi_client._ctl.commands.cordon import cordon, uncordon
from deviceapi_client._ctl.commands.describe import describe, topology
from deviceapi_client._ctl.commands.doctor import doctor
from deviceapi_client._ctl.commands.events import events
from deviceapi_client._ctl.commands.get import get, wait
from deviceapi_client._ctl.commands.repair import repair, retry, status
from deviceapi_client._ctl.commands.report import report
from deviceapi_client._ctl.commands.service import accept_links, accept_nic, clear, release
from deviceapi_client._ctl.commands.top import top
from deviceapi_client._ctl.session import Options

# `clear` may reopen the driver, for which the server allows 180 s.
_CLEAR_SECONDS = 200.0


_CLUSTER_COMMANDS = get, describe, events, wait, cordon, uncordon, clear, accept_links, burn_in, report, doctor
_NODE_HELP = "With --cluster, only this node's objects. Its GPUs can then be named by index."


def _set_node(context: click.Context, _: object, node: str | None) -> None:
    """Validates and stores --node, which may come before or after the command."""
    if node is not None:
        if not context.obj.cluster:
            raise click.UsageError("--node takes --cluster, before the command")
        if not re.fullmatch(r"[a-z0-9.-]{1,253}", node):
            raise click.UsageError(f"--node: {quote(node)} is not the name of a Node")
        context.obj.node = node


for _command in (*_CLUSTER_COMMANDS, status, retry):
    _command.params.append(click.Option(["--node"], expose_value=False, callback=_set_node, help=_NODE_HELP))


@click.group(
    commands=[*_CLUSTER_COMMANDS, repair, top, bundle, accept_nic, release, topology, apply, delete],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 1 invalid input or a failed check, 2 wrong usage, 3 not found, 4 timed out, 5 no server, "
    "6 conflict, 7 refused.",
)
@click.option(
    "--target", metavar="ADDRESS", help=f"The server's socket. [default: ${TARGET_VARIABLE}, or {DEFAULT_TARGET}]"
)
@click.option("--cluster", is_flag=True, help="Work on every node, through the cluster that kubectl would use.")
@click.option("--kubeconfig", metavar="FILE", help="As for kubectl. It implies --cluster.")
@click.option("--context", "kube_context", metavar="NAME", help="As for kubectl. It implies --cluster.")
@click.option("--node", help=_NODE_HELP)
@click.option(
    "--request-timeout",
    type=seconds,
    default="30s",
    show_default=True,
    help="For each call. clear's default is 200s.",
)
@click.option(
    "--kind", "kinds", multiple=True, metavar="PACKAGE", help="Also load the kinds in this device-codegen package."
)
@click.version_option(package_name="node-device-api", message="%(prog)s %(version)s")
@click.pass_context
def main(
    context: click.Context,
    target: str | None,
    cluster: bool,
    kubeconfig: str | None,
    kube_context: str | None,
    node: str | None,
    request_timeout: float,
    kinds: tuple[str, ...],
) -> None:
    """Inspect and manage this node's GPUs, or a cluster's."""
    cluster = bool(cluster or kubeconfig or kube_context)
    if cluster:
        if target:
            raise click.UsageError("give --target or --cluster, not both")
        if context.invoked_subcommand not in (subcommand.name for subcommand in (*_CLUSTER_COMMANDS, repair)):
            name = context.invoked_subcommand
            arguments = "-f - < FILE" if name == "apply" else "..."
            raise click.UsageError(
                f"{name} needs the node's own socket; run it in that node's pod: "
                f"kubectl exec -i -n NAMESPACE POD -c nvidia-device-plugin -- device-ctl {name} {arguments}"
            )
        # Even in a pod, kubectl prefers this file to the service account. The SDK does the reverse, as controllers do.
        usual = os.path.expanduser("~/.kube/config")  # noqa: PTH111 - pathlib's fails for a user with no home.
        if not (kubeconfig or os.environ.get("KUBECONFIG")) and os.access(usual, os.F_OK):
            kubeconfig = usual
    if (
        context.invoked_subcommand == "clear"
        and context.get_parameter_source("request_timeout") is ParameterSource.DEFAULT
    ):
        request_timeout = _CLEAR_SECONDS
    context.obj = Options(target, request_timeout, kinds, (kubeconfig, kube_context) if cluster else None)
    _set_node(context, None, node)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    For bash: source <(device-ctl completion bash)
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(main, {}, "device-ctl", "_DEVICE_CTL_COMPLETE").source())
