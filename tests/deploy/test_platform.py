import pytest

from deviceapi.errors import Invalid
from deviceapi_deploy._platform import Known, platform_of
from deviceapi_deploy._policy import parse_policy

OPENSHIFT = {"operator": {"use_ocp_driver_toolkit": True}}
OF_A_RELEASE = {"annotations": {"meta.helm.sh/release-namespace": "released"}}


def find(known=None, **parts):
    warnings = []
    return platform_of(parse_policy({"spec": {}, **parts}), known or Known(), warnings), " ".join(warnings)


@pytest.mark.parametrize(
    ("parts", "namespace"),
    [
        ({"status": {"namespace": "live"}, "metadata": OF_A_RELEASE}, "live"),
        ({"metadata": OF_A_RELEASE | {"namespace": "typed"}}, "released"),
    ],
)
def test_the_namespace_that_the_policy_names_is_followed(parts, namespace):
    platform, warnings = find(**parts)

    assert platform.namespace == namespace
    assert warnings == ""


@pytest.mark.parametrize(("spec", "namespace"), [({}, "gpu-operator"), (OPENSHIFT, "nvidia-gpu-operator")])
def test_a_guessed_namespace_is_named(spec, namespace):
    platform, warnings = find(spec=spec)

    assert platform.namespace == namespace
    assert f"so {namespace} is used" in warnings


def test_a_hinted_namespace_must_be_a_name():
    with pytest.raises(Invalid, match="the namespace"):
        find(status={"namespace": "{{ .Release.Namespace }}"})


def test_the_namespace_of_the_cluster_wide_policy_itself_is_named_and_not_followed():
    platform, warnings = find(metadata={"namespace": "default"})

    assert platform.namespace == "gpu-operator"
    assert "metadata.namespace, 'default', means nothing" in warnings


@pytest.mark.parametrize(
    ("operator", "runtime"),
    [
        ({}, "containerd"),
        ({"defaultRuntime": "crio"}, "crio"),
        ({"defaultRuntime": "docker", "use_ocp_driver_toolkit": True}, "crio"),
        ({"defaultRuntime": "containerd", "use_ocp_driver_toolkit": True}, "containerd"),
    ],
)
def test_a_hint_of_crio_is_followed_and_named(operator, runtime):
    platform, warnings = find(spec={"operator": operator})

    assert platform.runtime == runtime
    assert ("--runtime" in warnings) == (runtime == "crio")


@pytest.mark.parametrize(
    ("parts", "has_label"),
    [
        ({}, False),
        ({"metadata": {"labels": {"app.kubernetes.io/version": "v26.3.3"}}}, False),
        ({"metadata": {"labels": {"app.kubernetes.io/version": "v26.7.0"}}}, True),
        ({"spec": {"validator": {"version": "v26.10.1"}}}, True),
        ({"spec": {"validator": {"version": f"sha256:{'3' * 64}"}}}, False),
    ],
)
def test_the_client_label_is_counted_on_only_from_an_operator_that_sets_it(parts, has_label):
    assert find(**parts)[0].has_client_label is has_label


def test_the_user_beats_the_cluster_which_beats_the_policy():
    users, seen = Known(namespace="mine", is_openshift=False), Known(runtime="docker", is_openshift=True)
    platform, warnings = find(users.over(seen), spec=OPENSHIFT, status={"namespace": "live"})

    assert platform.namespace == "mine"
    assert platform.runtime == "docker"
    assert not platform.is_openshift
    assert warnings == ""
