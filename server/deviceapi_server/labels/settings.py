"""The settings that only `device-labels` has. They match those of NVIDIA's gpu-feature-discovery."""

from collections.abc import Mapping
from dataclasses import dataclass

from deviceapi.internal.codec.durations import seconds
from deviceapi_server.config import values
from deviceapi_server.config.load import Configuration, Sources, resolve
from deviceapi_server.config.settings import options_of, setting
from deviceapi_server.labels.host import MACHINE_TYPE_FILE
from deviceapi_server.system.errors import SetupError

_MIN_INTERVAL_SECONDS = 1.0
# These variables may also be given with the prefix GFD_, which takes precedence.
_PREFIXED = ("MIG_STRATEGY", "FAIL_ON_INIT_ERROR", "CONFIG_FILE")


def _interval(value: object) -> float | None:
    if values.text(value) == "infinite":
        return None
    # Go reads a number in the config file as nanoseconds.
    return max(value / 1e9 if isinstance(value, int | float) else seconds(values.text(value)), _MIN_INTERVAL_SECONDS)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class LabelSettings:
    """Says how often `device-labels` runs, and where it publishes the labels."""

    oneshot: bool = setting(
        values.boolean, "false", "oneshot", "GFD_ONESHOT", "flags.gfd.oneshot", help="label once, and exit")
    no_timestamp: bool = setting(
        values.boolean, "false", "no-timestamp", "GFD_NO_TIMESTAMP", "flags.gfd.noTimestamp",
        help="leave out the label gfd.timestamp")
    sleep_interval: float | None = setting(
        _interval, "60s", "sleep-interval", "GFD_SLEEP_INTERVAL", "flags.gfd.sleepInterval",
        help="the time between rounds, or infinite")
    output_file: str = setting(
        values.text, "/etc/kubernetes/node-feature-discovery/features.d/gfd", "output-file output", "GFD_OUTPUT_FILE",
        "flags.gfd.outputFile", may_be_empty=True, help="the feature file; empty for standard output")
    machine_type_file: str = setting(
        values.text, MACHINE_TYPE_FILE, "machine-type-file", "GFD_MACHINE_TYPE_FILE", "flags.gfd.machineTypeFile",
        may_be_empty=True, help="the file that names the machine's model")
    use_node_feature_api: bool = setting(
        values.boolean, "true", "use-node-feature-api", "GFD_USE_NODE_FEATURE_API USE_NODE_FEATURE_API",
        "flags.useNodeFeatureAPI", help="keep a NodeFeature object, in place of the file")
    namespace: str = setting(values.utf8_text, "default", "namespace", "NAMESPACE", help="the NodeFeature's namespace")
    pod_name: str = setting(
        values.utf8_text, "", "pod-name", "POD_NAME", help="the pod that, with its DaemonSet, owns the NodeFeature")
    kubeconfig: str = setting(values.text, "", "kubeconfig", "KUBECONFIG", help="in place of the pod's service account")
    kube_api_qps: str = setting(values.text, "", "kube-api-qps", "KUBE_API_QPS", help="accepted and ignored")
    kube_api_burst: str = setting(values.text, "", "kube-api-burst", "KUBE_API_BURST", help="accepted and ignored")
    # fmt: on


LABEL_OPTIONS = options_of(LabelSettings)


def with_prefixed(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment with each GFD_ variable copied over its unprefixed form."""
    return {**variables, **{name: variables[f"GFD_{name}"] for name in _PREFIXED if f"GFD_{name}" in variables}}


def read_label_settings(sources: Sources, configuration: Configuration) -> LabelSettings:
    path = configuration.settings.config_file
    section = configuration.in_file.get("flags.gfd", {})
    if not isinstance(section, dict):
        raise SetupError(f"{path}: flags.gfd must be a mapping of 'key: value' lines")
    # The server's parser does not look inside flags.gfd. As elsewhere in the file, keys are case-insensitive.
    given = {f"flags.gfd.{key}".lower(): value for key, value in section.items()}
    in_file = {option.key: given.get(option.key.lower()) for option in LABEL_OPTIONS.values()}
    in_file |= configuration.in_file
    resolved = {name: resolve(name, option, sources, in_file, path)[0] for name, option in LABEL_OPTIONS.items()}
    return LabelSettings(**resolved)
