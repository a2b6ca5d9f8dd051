import pytest
from kubernetes.client import V1DaemonSet

from deviceapi.errors import Invalid
from deviceapi_deploy import transform_device_plugin
from tests.deploy.helpers import by_name, variables

IMAGES = {"devicePlugin": {"image": "plugin:1"}, "validator": {"image": "validator:1"}}


def daemon_set(**pod):
    pod = {
        "initContainers": [{"name": "toolkit-validation"}, {"name": "config-manager-init"}],
        "containers": [{"name": "nvidia-device-plugin"}, {"name": "config-manager"}],
        **pod,
    }
    return V1DaemonSet.model_validate({"spec": {"selector": {}, "template": {"spec": pod}}})


def template(start=None, runtime="containerd", **spec):
    spec = {name: IMAGES.get(name, {}) | spec.get(name, {}) for name in IMAGES | spec}
    result = transform_device_plugin(start or daemon_set(), {"spec": spec}, runtime)
    return result.spec.template.model_dump(by_alias=True, exclude_none=True)


def plugin(**spec):
    return template(**spec)["spec"]["containers"][0]


def test_the_input_is_left_as_it_was():
    start = daemon_set()

    assert [each["name"] for each in template(start)["spec"]["containers"]] == ["nvidia-device-plugin"]
    assert start == daemon_set()


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        ({}, set()),
        ({"gds": {"enabled": True}}, {"GDS_ENABLED", "MOFED_ENABLED"}),
        ({"gdrcopy": {"enabled": True}, "gds": {"enabled": None}}, {"GDRCOPY_ENABLED"}),
    ],
)
def test_gds_brings_mofed_and_gdrcopy_stands_alone(spec, wanted):
    assert {name for name in variables(plugin(**spec)) if name.endswith("_ENABLED")} == {"CDI_ENABLED", *wanted}


def test_the_users_variables_win_and_keep_their_place():
    env = [{"name": "GDS_ENABLED", "value": "false"}, {"name": "container", "value": "a"}, {"name": "container"}]
    container = plugin(gds={"enabled": True}, devicePlugin={"env": env})

    assert container["env"][0] == {"name": "GDS_ENABLED", "value": "false"}
    assert container["env"][-1] == {"name": "container", "value": ""}


@pytest.mark.parametrize(
    ("runtime", "cdi", "runtime_class"),
    [
        ("containerd", {"enabled": False}, "nvidia"),
        ("crio", {}, "nvidia"),
        ("crio", {"enabled": False}, None),
        ("docker", {"nriPluginEnabled": True}, None),
    ],
)
def test_runtime_class(runtime, cdi, runtime_class):
    assert template(runtime=runtime, cdi=cdi)["spec"].get("runtimeClassName") == runtime_class


def test_the_hook_path_is_cleaned_and_needs_the_toolkit():
    hook = "NVIDIA_CDI_HOOK_PATH"

    assert variables(plugin(toolkit={"installDir": "/opt//nv/"}))[hook] == "/opt/nv/toolkit/nvidia-cdi-hook"
    assert hook not in variables(plugin(toolkit={"enabled": False}))


def test_an_image_comes_from_the_policy_and_else_from_the_operators_variable(monkeypatch):
    with pytest.raises(Invalid, match=r"spec\.devicePlugin\.image: is missing"):
        plugin(devicePlugin={"image": ""})
    monkeypatch.setenv("DEVICE_PLUGIN_IMAGE", "from-variable:2")

    assert plugin(devicePlugin={"image": ""})["image"] == "from-variable:2"
    assert plugin(devicePlugin={"repository": "r", "image": "i", "version": "sha256:ab"})["image"] == "r/i@sha256:ab"


def test_each_validation_gets_its_own_variables():
    start = daemon_set(initContainers=[{"name": name} for name in ("driver-validation", "toolkit-validation", "other")])
    validator = {name: {"env": [{"name": name}]} for name in ("driver", "toolkit")}
    driver, toolkit, other = template(start, validator=validator)["spec"]["initContainers"]

    assert variables(driver) == {"driver": ""}
    assert variables(toolkit) == {"toolkit": ""}
    assert other == {"name": "other"}
    assert driver["image"] == "validator:1"
    assert driver["securityContext"] == {"runAsUser": 0}


def test_a_config_reaches_every_reader_and_resources_every_container():
    names = ("nvidia-device-plugin", "mps-control-daemon-ctr", "config-manager", "other")
    start = daemon_set(hostPID=True, containers=[{"name": name} for name in names])
    settings = {"config": {"name": "configs"}, "resources": {"limits": {"cpu": 1}, "requests": {"cpu": 0.5}}}
    pod = template(start, devicePlugin=settings)["spec"]

    assert [each["name"] for each in pod["containers"] if "CONFIG_FILE" in variables(each)] == list(names[:2])
    assert "shareProcessNamespace" not in pod
    for container in (*pod["containers"], by_name(pod["initContainers"])["config-manager-init"]):
        assert container["resources"] == {"limits": {"cpu": "1"}, "requests": {"cpu": "0.5"}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": daemon_set(containers=[])}, "none is named nvidia-device-plugin"),
        ({"runtime": "cri-o"}, "not one of containerd, crio, docker"),
        ({"start": daemon_set(volumes=[{"name": "mps-shm"}]), "devicePlugin": {"mps": {"root": "/m"}}}, "hostPath"),
    ],
)
def test_what_cannot_be_transformed_is_explained(arguments, message):
    with pytest.raises(Invalid, match=message):
        template(**arguments)
