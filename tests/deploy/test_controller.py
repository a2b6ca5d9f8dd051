from deviceapi_deploy._policy import parse_policy
from deviceapi_deploy._render import Choices, render
from tests.deploy.helpers import sample_policy


def pods(**choices):
    policy = sample_policy(devicePlugin={"imagePullSecrets": ["registry"]})
    manifests = render(parse_policy(policy), Choices(image="ours:1", **choices)).manifests
    workloads = (each for each in manifests if each["kind"] in ("DaemonSet", "Deployment"))
    return {each["kind"]: each["spec"]["template"]["spec"] for each in workloads}


def test_it_comes_with_the_agent_and_may_run_wherever_that_does():
    found = pods(has_agent=True)
    agents = found["DaemonSet"]
    pod = found["Deployment"]

    assert pod["containers"][0]["image"] == "ours:1"
    assert pod["imagePullSecrets"] == [{"name": "registry"}]
    assert pod["priorityClassName"] == agents["priorityClassName"]
    assert all(each in pod["tolerations"] for each in agents["tolerations"])
    assert "device.nvidia.com/unhealthy" in [each.get("key") for each in pod["tolerations"]]


def test_it_is_left_out_on_request_or_with_no_agent():
    assert pods().keys() == {"DaemonSet"}
    assert pods(has_agent=True, has_controller=False).keys() == {"DaemonSet"}
