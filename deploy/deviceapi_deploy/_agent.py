"""The manifests of `device-agent`: as a container of our pod, or as a DaemonSet of its own."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from deviceapi_deploy._fleet_files import Manifest, filled_in, read
from deviceapi_deploy._quota import quotas_for

_OWN_NAME = "device-agent"


class Options(NamedTuple):
    """These options say what the agent does besides mirroring the node's GPUs to the cluster."""

    repairs: bool = False
    labels: bool = False
    flags: tuple[str, ...] = ()
    burns_in: bool = False


_DEFAULT_OPTIONS = Options()


def definitions() -> list[Manifest]:
    return read("fleet/definitions.yaml")


def rights(service_account: str, namespace: str, options: Options = _DEFAULT_OPTIONS) -> list[Manifest]:
    """Returns the RBAC objects and admission policies that the agent needs for these options."""
    wanted = {
        "rights": True,
        "labels-rights": options.labels,
        "repair-rights": options.repairs,
        "burn-in-rights": options.burns_in,
    }
    return [each for stem in wanted if wanted[stem] for each in filled_in(stem, service_account, namespace)]


def standalone_manifests(
    namespace: str, image: str, node_selector: Mapping[str, str], socket_folder: str, options: Options, driver_root: str
) -> list[Manifest]:
    """Returns the manifests of the agent as a DaemonSet of its own, for a server that runs in the operator's pod."""
    account, daemon_set, *_ = read("agent.yaml")
    account["metadata"]["namespace"] = namespace
    daemon_set["metadata"]["namespace"] = namespace
    pod = daemon_set["spec"]["template"]["spec"]
    pod["containers"][0]["image"] = image
    pod["volumes"][1]["hostPath"]["path"] = socket_folder
    pod["nodeSelector"] = dict(node_selector) or pod["nodeSelector"]
    apply_options(pod, options, driver_root)
    return [*definitions(), account, *rights(_OWN_NAME, namespace, options), *quotas_for(daemon_set), daemon_set]


def apply_options(pod: Manifest, options: Options, driver_root: str) -> None:
    agent = pod["containers"][-1]
    if options.labels:
        agent["env"].append({"name": "LABELS", "value": "true"})
    *_, for_commands, for_repair = read("agent.yaml")
    if options.repairs or options.burns_in:
        agent["securityContext"] = for_commands["securityContext"]
        for addition in (for_repair, for_commands) if options.repairs else (for_commands,):
            agent["args"] += addition["args"]
            agent["volumeMounts"] += addition["volumeMounts"]
            pod["volumes"] += addition["volumes"]
        if driver_root != "/":
            agent["args"].append(f"--driver-root={driver_root}")
    if options.burns_in:
        agent["args"].append("--burn-in")
        for server in pod["containers"][:-1]:
            server["env"].append({"name": "DEVICE_API_BURN_IN_GATE", "value": "true"})
    # Escape each $, because the kubelet expands $(NAME) in arguments, and turns $$ into $.
    agent["args"] += [flag.replace("$", "$$") for flag in options.flags]
    _follow_the_metrics_address(agent)


def _follow_the_metrics_address(agent: Manifest) -> None:
    """Moves or removes the probes if a user's flag moves or closes their port. Failing probes would kill the agent."""
    address = ""
    for argument, following in itertools.pairwise([*agent["args"], ""]):
        flag, equals, value = argument.partition("=")
        if flag == "--metrics-bind-address":
            address = value if equals else following
    host, _, port = address.rpartition(":")
    if host in ("", "0.0.0.0", "[::]") and port.isdecimal() and int(port) > 0:
        agent["ports"][0]["containerPort"] = int(port)
    else:
        for key in ("ports", "startupProbe", "livenessProbe", "readinessProbe"):
            del agent[key]


def add_to_pod(pod: Manifest) -> None:
    """Adds the agent to the server's pod. It replaces the config-manager sidecar, if there is one, and does its job."""
    own = read("agent.yaml")[1]["spec"]["template"]["spec"]
    (agent,) = own["containers"]
    (server, *sidecars) = pod["containers"]
    token_mount = agent["volumeMounts"][0]
    token = own["volumes"][0]
    agent |= {key: server[key] for key in ("image", "imagePullPolicy") if key in server}
    for sidecar in sidecars:
        agent["env"] += [each for each in sidecar["env"] if each["name"] not in ("NODE_NAME", "NVIDIA_VISIBLE_DEVICES")]
        agent["volumeMounts"] += sidecar["volumeMounts"]
        agent["securityContext"] = sidecar["securityContext"]
    for container in pod["initContainers"]:
        if container["name"] == "config-manager-init":
            container["volumeMounts"].append(token_mount)
    pod |= {"containers": [server, agent], "automountServiceAccountToken": False, "volumes": [*pod["volumes"], token]}
