"""The manifests of `device-controller`, which is installed wherever the agent is."""

import copy

from deviceapi_deploy._fleet_files import Manifest, filled_in


def rights(name: str, namespace: str) -> list[Manifest]:
    """Returns its service account, roles and admission policies. `name` is that of the agents' service account."""
    return filled_in("controller-rights", name, namespace)


def manifests_beside(daemon_set: Manifest) -> list[Manifest]:
    """Returns its rights and its Deployment, which has the image, priority and tolerations of the agents' pod."""
    agents = copy.deepcopy(daemon_set["spec"]["template"]["spec"])
    name = agents["serviceAccountName"]
    namespace = daemon_set["metadata"]["namespace"]
    (deployment,) = filled_in("controller", name, namespace)
    pod = deployment["spec"]["template"]["spec"]
    pod |= {key: agents[key] for key in ("priorityClassName", "imagePullSecrets") if key in agents}
    # Its own come first, since a taint's first matching toleration says how long the pod stays.
    pod["tolerations"] += [each for each in agents.get("tolerations", ()) if each not in pod["tolerations"]]
    agent = agents["containers"][-1]
    pod["containers"][0] |= {key: agent[key] for key in ("image", "imagePullPolicy") if key in agent}
    return [*rights(name, namespace), deployment]
