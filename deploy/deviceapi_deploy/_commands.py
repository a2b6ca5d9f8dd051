"""The subcommands of `device-deploy`."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import click
from kubernetes import client as k8s

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.codec.documents import to_yaml
from deviceapi.internal.codec.names import check_label_value, check_qualified_name
from deviceapi.internal.runtime.text import printable, quote
from deviceapi_deploy import _agent, _cluster, _controller
from deviceapi_deploy._models import read_object, to_manifest, validate
from deviceapi_deploy._platform import Known
from deviceapi_deploy._policy import ClusterPolicy, ignored_settings, parse_policy
from deviceapi_deploy._render import DEVICE_PLUGINS_FOLDER, Choices, render
from deviceapi_deploy._transform import RUNTIMES, transform_device_plugin

_POLICY_HELP = "YAML or JSON, as kubectl prints it, or - for standard input."
_DETECTED_DEFAULT = "[default: apply detects it in the cluster; otherwise it is guessed from the policy]"


def _labels(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    labels = {}
    for pair in (pair.strip() for text in texts for pair in text.split(",")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise Invalid(f"--node-selector: {quote(pair)} must be KEY=VALUE")
        check_qualified_name(key, "--node-selector")
        check_label_value(value, "--node-selector")
        labels[key] = value
    return labels


def _absolute(_: click.Context, __: click.Parameter, path: str) -> str:
    if not path.startswith("/"):
        raise click.BadParameter(f"{quote(path)} must be an absolute path")
    return path


def _agent_options(command: Callable[..., None]) -> Callable[..., None]:
    flag_help = "An extra flag for device-agent, as in --agent-flag=--max-attempts=1."
    repair_help = "Have the agent repair faulty GPUs. It is then privileged, and may evict its node's pods."
    controller_help = "With the agent, add device-controller, which marks silent nodes Unknown. [default: add it]"
    command = click.option("--controller/--no-controller", "has_controller", default=True, help=controller_help)(
        command
    )
    command = click.option("--agent-flag", "agent_flags", metavar="FLAG", multiple=True, help=flag_help)(command)
    command = click.option("--labels", is_flag=True, help="Have the agent label each Node by its GPUs.")(command)
    burn_in_help = "Have the agent test free GPUs, and new ones before their first pod. It is then privileged."
    command = click.option("--burn-in", is_flag=True, help=burn_in_help)(command)
    return click.option("--repair", is_flag=True, help=repair_help)(command)


def _choice_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--device-plugins-dir",
            "device_plugins_folder",
            metavar="PATH",
            default=DEVICE_PLUGINS_FOLDER,
            show_default=True,
            callback=_absolute,
            help="The host folder of the kubelet's registration socket.",
        ),
        click.option(
            "--node-selector",
            metavar="KEY=VALUE",
            multiple=True,
            callback=_labels,
            help="The nodes to run on. [default: the GPU nodes on which the operator's plugin is off]",
        ),
        click.option("--namespace", "-n", help="[default: the one that the policy names, or the operator's usual one]"),
        click.option("--image", default="", help="Your build of deploy/Dockerfile, in place of the policy's image."),
        click.option("--agent", "has_agent", is_flag=True, help="Add device-agent, with its definitions and rights."),
        click.option(
            "--driver-from-runtime",
            is_flag=True,
            help="Have NVIDIA's runtime give the server the driver. It may then not start while a GPU needs a reset.",
        ),
        click.option("--runtime", type=click.Choice(RUNTIMES), help=f"The nodes' runtime. {_DETECTED_DEFAULT}"),
        click.option(
            "--openshift/--no-openshift",
            "is_openshift",
            default=None,
            help=f"OpenShift gets its privileged SCC, and its own default namespace and runtime. {_DETECTED_DEFAULT}",
        ),
    ):
        command = option(command)
    return _agent_options(command)


def _choices(
    seen: Known, namespace: str | None, runtime: str | None, is_openshift: bool | None, **rest: Any
) -> Choices:
    options = _agent.Options(rest.pop("repair"), rest.pop("labels"), rest.pop("agent_flags"), rest.pop("burn_in"))
    return Choices(agent_options=options, known=Known(namespace, runtime, is_openshift).over(seen), **rest)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="node-device-api")
def device_deploy() -> None:
    """Turn the GPU Operator's ClusterPolicy into a DaemonSet."""


@device_deploy.command()
@click.option("--cluster-policy", metavar="FILE", required=True, help=_POLICY_HELP)
@click.option("--daemonset", metavar="FILE", required=True, help="The DaemonSet to start from.")
@click.option(
    "--runtime", type=click.Choice(RUNTIMES), default=RUNTIMES[0], show_default=True, help="The nodes' runtime."
)
def transform(cluster_policy: str, daemonset: str, runtime: str) -> None:
    """Print a DaemonSet as the operator would change it."""
    if cluster_policy == daemonset == "-":
        raise click.UsageError("only one of --cluster-policy and --daemonset can be standard input")
    policy = _read(cluster_policy, "ClusterPolicy")
    daemon_set = validate(k8s.V1DaemonSet, _read(daemonset, "DaemonSet"), "DaemonSet")
    _warn(ignored_settings(parse_policy(policy)))
    _print([to_manifest(transform_device_plugin(daemon_set, policy, runtime))])


@device_deploy.command("render")
@click.option("--cluster-policy", metavar="FILE", required=True, help=_POLICY_HELP)
@_choice_options
def print_manifests(cluster_policy: str, **choices: Any) -> None:
    """Print the server's manifests for a policy."""
    rendering = render(parse_policy(_read(cluster_policy, "ClusterPolicy")), _choices(Known(), **choices))
    _warn(rendering.warnings)
    _print(rendering.manifests)


@device_deploy.command()
@click.option("--cluster-policy", metavar="FILE", help=f"{_POLICY_HELP} [default: the cluster's own]")
@_choice_options
@click.option("--kubeconfig", metavar="FILE", envvar="KUBECONFIG", show_envvar=True)
@click.option("--context", help="The kubeconfig's context, if not its current one.")
@click.option("--dry-run", is_flag=True, help="Have the cluster check everything and keep nothing.")
def apply(
    cluster_policy: str | None, kubeconfig: str | None, context: str | None, dry_run: bool, **choices: Any
) -> None:
    """Put those manifests on the cluster, by server-side apply."""
    from_file = parse_policy(_read(cluster_policy, "ClusterPolicy")) if cluster_policy is not None else None

    async def connect_and_apply() -> None:
        async with _cluster.connect(kubeconfig, context) as cluster:
            await _apply(cluster, from_file, dry_run, choices)

    asyncio.run(connect_and_apply())


async def _apply(cluster: Cluster, from_file: ClusterPolicy | None, dry_run: bool, choices: dict[str, Any]) -> None:
    click.echo(f"Using the cluster at {printable(cluster.host)}", err=True)
    policy = from_file or parse_policy(await _cluster.live_policy(cluster))
    rendering = render(policy, _choices(await _cluster.survey(cluster), **choices))
    _warn(rendering.warnings)
    config = policy.spec.device_plugin.config
    if config.name:
        _warn(await _cluster.check_config_map(cluster, rendering.namespace, config))
    # All are tried first, so that one which the cluster refuses leaves nothing half done.
    for manifest in rendering.manifests:
        await _cluster.apply(cluster, manifest, dry_run=True)
    for manifest in rendering.manifests:
        if not dry_run:
            await _cluster.apply(cluster, manifest, dry_run=False)
        click.echo(f"{manifest['kind'].lower()}/{manifest['metadata']['name']} applied{' (dry run)' * dry_run}")


@device_deploy.command()
def crds() -> None:
    """Print the definitions of the built-in kinds' mirrors, which device-agent needs."""
    _print(_agent.definitions())


@device_deploy.command()
@click.option("--namespace", "-n", required=True, help="A namespace that allows pods with host paths.")
@click.option("--image", required=True, help="Your build of deploy/Dockerfile.")
@click.option(
    "--node-selector",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_labels,
    help="The nodes that run our server. [default: nvidia.com/gpu.present=true]",
)
@click.option(
    "--socket-dir",
    metavar="PATH",
    default=f"{DEVICE_PLUGINS_FOLDER}/device-api",
    show_default=True,
    callback=_absolute,
    help="The host folder of the server's main socket.",
)
@_agent_options
@click.option(
    "--driver-root",
    metavar="PATH",
    default="/",
    callback=_absolute,
    help="For --repair and --burn-in, the driver's root on the host. [default: wherever the driver is found]",
)
def agent(
    namespace: str,
    image: str,
    node_selector: dict[str, str],
    socket_dir: str,
    repair: bool,
    burn_in: bool,
    labels: bool,
    agent_flags: tuple[str, ...],
    has_controller: bool,
    driver_root: str,
) -> None:
    """Print device-agent as a DaemonSet of its own, for a server in the operator's pod."""
    options = _agent.Options(repair, labels, agent_flags, burn_in)
    if burn_in:
        _warn(
            ["to keep new GPUs out until they pass, add DEVICE_API_BURN_IN_GATE=true to the policy's devicePlugin.env"]
        )
    *rest, daemon_set = _agent.standalone_manifests(namespace, image, node_selector, socket_dir, options, driver_root)
    controller = _controller.manifests_beside(daemon_set) if has_controller else []
    _print([*rest, *controller, daemon_set])


def _read(source: str, kind: str) -> dict[str, Any]:
    """Only warns of a duplicate key, and takes the last, as kubectl did when it read the file."""
    return read_object(source, kind, on_duplicate_key=lambda warning: _warn([warning]))


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)


def _print(manifests: list[dict[str, Any]]) -> None:
    click.echo(to_yaml(manifests, sort_keys=True).encode(), nl=False)  # YAML is UTF-8 in any locale.
