"""The manifests of `device-agent`: as a container of our pod, or as a DaemonSet of its own."""

import itertools
import json
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

import yaml

from deviceapi.internal.codec.names import check_namespace
from deviceapi_deploy._quota import quotas_for

Manifest = dict[str, Any]

_OWN_NAME = "device-agent"


class Jobs(NamedTuple):
    """What the agent does besides its mirror."""

    repairs: bool = False
    labels: bool = False
    flags: tuple[str, ...] = ()


_NO_JOBS = Jobs()


def _read(file: str) -> list[Manifest]:
    return list(yaml.safe_load_all(files(__package__).joinpath(file).read_text()))


def definitions() -> list[Manifest]:
    return _read("fleet/definitions.yaml")


def rights(service_account: str, namespace: str, jobs: Jobs = _NO_JOBS) -> list[Manifest]:
    check_namespace(namespace, "--namespace")
    # An unquoted namespace of digits would be read as a number, so the values go in after the parsing.
    wanted = {"rights": True, "labels-rights": jobs.labels, "repair-rights": jobs.repairs}
    text = json.dumps([each for name in wanted if wanted[name] for each in _read(f"fleet/{name}.yaml")])
    manifests: list[Manifest] = json.loads(Template(text).safe_substitute(NAME=service_account, NAMESPACE=namespace))
    return manifests


def on_its_own(
    namespace: str, image: str, node_selector: Mapping[str, str], socket_folder: str, jobs: Jobs, driver_root: str
) -> list[Manifest]:
    account, daemon_set, _ = _read("agent.yaml")
    account["metadata"]["namespace"] = daemon_set["metadata"]["namespace"] = namespace
    pod = daemon_set["spec"]["template"]["spec"]
    pod["containers"][0]["image"] = image
    pod["volumes"][1]["hostPath"]["path"] = socket_folder
    pod["nodeSelector"] = dict(node_selector) or pod["nodeSelector"]
    give_jobs(pod, jobs, driver_root)
    return [*definitions(), account, *rights(_OWN_NAME, namespace, jobs), *quotas_for(daemon_set), daemon_set]


def give_jobs(pod: Manifest, jobs: Jobs, driver_root: str) -> None:
    agent = pod["containers"][-1]
    if jobs.labels:
        agent["env"].append({"name": "LABELS", "value": "true"})
    if jobs.repairs:
        *_, more = _read("agent.yaml")
        agent["args"] += more["args"]
        agent["securityContext"] = more["securityContext"]
        agent["volumeMounts"] += more["volumeMounts"]
        pod["volumes"] += more["volumes"]
        if driver_root != "/":
            agent["args"].append(f"--driver-root={driver_root}")
    # The kubelet would expand $(NAME), and make one $ of two.
    agent["args"] += [flag.replace("$", "$$") for flag in jobs.flags]
    _follow_the_metrics_address(agent)


def _follow_the_metrics_address(agent: Manifest) -> None:
    """A user's flag may move or close the port, and probes that then failed would have the agent killed."""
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


def add_to(pod: Manifest) -> None:
    """It takes the place and the job of the config-manager sidecar, if there is one."""
    own = _read("agent.yaml")[1]["spec"]["template"]["spec"]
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
