"""The command line of `device-agent`."""

import re
from typing import Any

import click

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.config_switch import Switch, option, switch_options
from deviceapi.internal.codec.names import check_namespace
from deviceapi.internal.runtime.addresses import host_and_port
from deviceapi.internal.runtime.text import quote
from deviceapi_agent._agent import Agent
from deviceapi_agent._burn_in.options import burn_in_options, take_burn_in_policy
from deviceapi_agent._repair.options import repair_options, take_policy

# A mirror's name is the node's name, a dot and a UUID, and must fit into 253 characters.
_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,210}[a-z0-9])?")


def _check_node_name(_: click.Context, __: click.Parameter, name: str) -> str:
    if not _NODE_NAME.fullmatch(name):
        raise click.BadParameter(f"{quote(name)} is not the name of a Node, or has more than 212 characters")
    return name


def _check_namespace(_: click.Context, __: click.Parameter, namespace: str) -> str:
    try:
        check_namespace(namespace, "a namespace")
    except Invalid as error:
        raise click.BadParameter(str(error)) from None
    return namespace


def _check_address(_: click.Context, __: click.Parameter, address: str) -> str:
    try:
        host_and_port(address)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return address


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@option("--node-name", required=True, callback=_check_node_name, help="The name of this node's Node object.")
@click.option(
    "--namespace",
    envvar="POD_NAMESPACE",
    show_envvar=True,
    required=True,
    callback=_check_namespace,
    help="The namespace of the agent's Lease.",
)
@click.option("--target", metavar="ADDRESS", help="The server's main socket. [default: as for device-ctl]")
@option("--kubeconfig", help="A kubeconfig file to use in place of the pod's service account.")
@click.option(
    "--metrics-bind-address",
    default="",
    callback=_check_address,
    help="HOST:PORT or :PORT for /metrics, /healthz and /readyz.",
)
@option("--labels", is_flag=True, help="Keep the labels of NVIDIA's GPU feature discovery on the Node.")
@repair_options
@burn_in_options
@switch_options(required=False)
@click.version_option(package_name="node-device-api", message="%(prog)s %(version)s")
def device_agent(
    node_name: str,
    namespace: str,
    target: str | None,
    kubeconfig: str | None,
    metrics_bind_address: str,
    node_label: str,
    labels: bool,
    **rest: Any,
) -> None:
    """Mirror this node's GPUs to the cluster, carry out the cluster's requests, and with --repair fix faulty GPUs.

    With --burn-in it tests free GPUs.
    With --config-file-srcdir and --config-file-dst it also does what config-manager does.
    """
    repair = take_policy(rest)
    burn_in = take_burn_in_policy(rest)
    if bool(rest["config_file_srcdir"]) != bool(rest["config_file_dst"]):
        raise click.UsageError("--config-file-srcdir and --config-file-dst go together")
    Agent(
        node_name,
        namespace,
        target=target,
        kubeconfig=kubeconfig,
        metrics_bind_address=metrics_bind_address,
        config=(Switch(**rest), node_label) if rest["config_file_dst"] else None,
        labels=labels,
        repair=repair,
        burn_in=burn_in,
    ).manager.run()
