"""Declares every setting of the server, with its flags, environment variables and key in the config file."""

import dataclasses
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from deviceapi.internal.runtime.addresses import DEFAULT_TARGET, TARGET_VARIABLE
from deviceapi_server.config import values
from deviceapi_server.config.checks import CheckRules
from deviceapi_server.config.sharing import Naming, Sharing

T = TypeVar("T")

_PLUGINS_FOLDER = Path("/var/lib/kubelet/device-plugins")
AUXILIARY_NAMES = ("gdrcopy", "gds", "mofed")
MAX_DRA_REPLICAS = 128
"""Each replica is a device in a ResourceSlice, and the scheduler reads them all for every pod."""
CDI_STRATEGIES = {"cdi-annotations", "cdi-cri"}
CDI_FEATURE_FLAGS = (
    "disable-ipc-discoverer",
    "enable-coherent-annotations",
    "enable-explicit-driver-libraries",
    # These three are accepted for compatibility. They turn off features that we do not have.
    "disable-multiple-csv-devices",
    "disable-nvsandboxutils",
    "no-additional-gids-for-device-nodes",
)
CDI_HOOKS = (
    "all",
    "chmod",
    "create-symlinks",
    "disable-device-node-modification",
    "enable-cuda-compat",
    "update-application-profile",
    "update-ldcache",
)


class Option(NamedTuple):
    """How one setting is given and parsed. Each field of `Settings` carries one in its metadata."""

    flags: tuple[str, ...]
    variables: tuple[str, ...]
    key: str
    """The setting's dotted key in the config file, or an empty string if it has none."""
    parse: Callable[[object], Any]
    default: str
    help: str
    repeats: bool
    may_be_empty: bool
    """Whether an empty value is meaningful. If it is not, an empty value selects the default."""


def setting(
    parse: Callable[[object], T],
    default: str,
    flags: str,
    variables: str = "",
    key: str = "",
    *,
    help: str,
    repeats: bool = False,
    may_be_empty: bool = False,
) -> T:
    """Declares a dataclass field as a setting. `flags` and `variables` are lists separated by spaces."""
    names = tuple(f"--{flag}" for flag in flags.split())
    may_be_empty = may_be_empty or parse is values.boolean
    option = Option(names, tuple(variables.split()), key, parse, default, help, repeats, may_be_empty)
    return dataclasses.field(default=parse(default), metadata={"option": option})


def _unless_empty(parse: Callable[[object], T]) -> Callable[[object], T | None]:
    return lambda value: parse(value) if value != "" else None


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The server's resolved settings."""

    # The Device API.
    bind_address: Path = setting(
        values.socket_address, DEFAULT_TARGET, "bind-address", TARGET_VARIABLE,
        help="the Device API's Unix socket, mode 0660")
    socket_group: int | None = setting(
        _unless_empty(values.group), "", "socket-group", "DEVICE_API_SOCKET_GROUP",
        help="the group, by name or number, that may use the main socket")
    read_only_bind_address: Path | None = setting(
        _unless_empty(values.socket_address), "", "read-only-bind-address", "DEVICE_API_READ_ONLY_BIND_ADDRESS",
        help="a second socket for get, list and watch, mode 0666; give it a folder of its own")
    datastore: Path | None = setting(
        values.datastore, "sqlite:///var/lib/nvidia-device-api/state.db", "datastore-endpoint",
        "DEVICE_API_DATASTORE_ENDPOINT", help="where state is kept: sqlite:///PATH or memory")
    kinds: tuple[str, ...] = setting(
        values.words, "", "kind", "DEVICE_API_KINDS", repeats=True,
        help="also serve the kinds of this package, written by device-codegen")
    kind_descriptors: Path | None = setting(
        _unless_empty(values.path), "", "kind-descriptors", "DEVICE_API_KIND_DESCRIPTORS",
        help="also serve the kinds of the descriptor files, *.json, in this folder")
    metrics_bind_address: tuple[str, int] | None = setting(
        values.host_and_port, "", "metrics-bind-address", "DEVICE_API_METRICS_BIND_ADDRESS",
        help="HOST:PORT or :PORT for /metrics, /healthz and /readyz")
    metrics_holder_names: bool = setting(
        values.boolean, "false", "metrics-holder-names", "DEVICE_API_METRICS_HOLDER_NAMES",
        help="name the pods that hold GPUs there, to whoever can reach the port")
    dcgm_metrics: bool = setting(
        values.boolean, "false", "dcgm-metrics", "DEVICE_API_DCGM_METRICS",
        help="also serve dcgm-exporter's default metrics there")
    log_format: str = setting(
        values.one_of("text", "json"), "text", "log-format", "DEVICE_API_LOG_FORMAT", help="text or json")
    log_level: str = setting(
        values.one_of("debug", "info", "warning", "error"), "info", "log-level", "DEVICE_API_LOG_LEVEL",
        help="debug, info, warning or error")
    node_name: str = setting(
        values.utf8_text, "", "node-name", "NODE_NAME", help="the node's name in each Gpu, if not the host name")

    # Health.
    readiness_gates: tuple[str, ...] = setting(
        values.gates, "", "readiness-gates", "DEVICE_API_READINESS_GATES", repeats=True,
        help="conditions that must be True before a GPU is in service")
    burn_in_gate: bool = setting(
        values.boolean, "false", "burn-in-gate", "DEVICE_API_BURN_IN_GATE",
        help="the gate BurnInReady, except for GPUs that are in use or in service when it is turned on")
    expected_gpus: int | None = setting(
        _unless_empty(values.count), "", "expected-gpus", "DEVICE_API_EXPECTED_GPUS",
        help="how many GPUs must be served, if not all that NVML and the PCI bus show")
    kernel_log: Path | bool = setting(
        values.kernel_log, "true", "kernel-log", "DEVICE_API_KERNEL_LOG", may_be_empty=True,
        help="read the kernel's log through syslog(2) or, given a path, from /dev/kmsg or a file in its format")
    disabled_xids: tuple[str, ...] = setting(
        values.words, "", "disable-healthchecks", "DP_DISABLE_HEALTHCHECKS", "health.disabledXids", repeats=True,
        help="Xids that leave a GPU in service, or all")
    enabled_xids: tuple[str, ...] = setting(
        values.words, "", "enable-healthchecks", "DP_ENABLE_HEALTHCHECKS", "health.enabledXids", repeats=True,
        help="Xids that take a GPU out of service even if they are disabled, or all")

    # Our additions to the device plugin.
    auxiliary_resources: tuple[str, ...] = setting(
        values.some_of(*AUXILIARY_NAMES), "", "auxiliary-resources", "DEVICE_API_AUXILIARY_RESOURCES",
        "flags.auxiliaryResources", repeats=True,
        help="offer gds, gdrcopy or mofed as nvidia.com/NAME, and give it only to pods that ask")
    excluded_gpus: tuple[str, ...] = setting(
        values.gpu_names, "", "exclude-gpus", "DEVICE_API_EXCLUDE_GPUS", "flags.excludeGpus", repeats=True,
        help="GPUs to monitor and not offer, by index, UUID or PCI address")
    per_gpu_resources: bool = setting(
        values.boolean, "false", "per-gpu-resources", "DEVICE_API_PER_GPU_RESOURCES", "flags.perGpuResources",
        help="honour the config file's resources, and rename and devices under sharing")
    share_api_with_pods: bool = setting(
        values.boolean, "false", "share-api-with-pods", "DEVICE_API_SHARE_API_WITH_PODS",
        help="give every container that gets a GPU a socket that shows only its own devices")
    socket_host_folder: str | None = setting(
        _unless_empty(values.absolute_path), "", "socket-host-folder", "DEVICE_API_SOCKET_HOST_FOLDER",
        help="where the main socket's folder is on the host, if this process sees it at another path")
    pod_resources_socket: Path | None = setting(
        values.optional_socket, "", "pod-resources-socket", "DEVICE_API_POD_RESOURCES_SOCKET",
        help="the kubelet socket that lists who holds each GPU, if not its pod-resources/kubelet.sock")
    own_plugin_sockets: bool = setting(
        values.boolean, "false", "own-plugin-sockets", "DEVICE_API_OWN_PLUGIN_SOCKETS",
        help="register under socket names that NVIDIA's plugin does not use, so that it can start beside us")
    cdi_root: str = setting(
        values.absolute_path, "/var/run/cdi", "cdi-root", "CDI_ROOT", help="the folder for CDI specs")

    # Dynamic Resource Allocation.
    dra: bool = setting(
        values.boolean, "false", "dra", "DEVICE_API_DRA",
        help="offer the devices as the DRA driver gpu.nvidia.com, in place of the device plugin")
    dra_taints: bool = setting(
        values.boolean, "false", "dra-taints", "DEVICE_API_DRA_TAINTS",
        help="taint a device that is out of service, if the cluster keeps taints, rather than leave it out")
    kubeconfig: str = setting(
        values.text, "", "kubeconfig", "DEVICE_API_KUBECONFIG", help="for --dra, in place of the pod's service account")
    plugins_registry: Path | None = setting(
        _unless_empty(values.path), "", "plugins-registry", "DEVICE_API_PLUGINS_REGISTRY",
        help="the kubelet's folder for DRA drivers' sockets, if not plugins_registry beside pod-resources")

    # NVIDIA's device plugin.
    kubelet_socket: Path | None = setting(
        values.optional_socket, f"{_PLUGINS_FOLDER}/kubelet.sock", "kubelet-socket", "KUBELET_SOCKET",
        may_be_empty=True, help="the kubelet's registration socket; ours go beside it; empty for no device plugin")
    config_file: str = setting(
        values.text, "", "config-file", "CONFIG_FILE", help="a version v1 config file, read again on SIGHUP")
    mig_strategy: str = setting(
        values.one_of("none", "single", "mixed"), "none", "mig-strategy", "MIG_STRATEGY", "flags.migStrategy",
        help="how MIG devices are offered: none, single or mixed")
    fail_on_init_error: bool = setting(
        values.boolean, "true", "fail-on-init-error", "FAIL_ON_INIT_ERROR", "flags.failOnInitError",
        help="exit if the driver cannot be opened at the start, rather than keep trying as a DRA driver does")
    driver_root: str = setting(
        values.absolute_path, "/", "driver-root nvidia-driver-root", "NVIDIA_DRIVER_ROOT", "flags.nvidiaDriverRoot",
        help="where the driver is installed on the host")
    dev_root: str | None = setting(
        _unless_empty(values.absolute_path), "", "dev-root nvidia-dev-root", "NVIDIA_DEV_ROOT", "flags.nvidiaDevRoot",
        help="the folder that holds the driver's dev folder on the host, if not the driver root")
    container_driver_root: str = setting(
        values.absolute_path, "/driver-root", "driver-root-ctr-path container-driver-root",
        "DRIVER_ROOT_CTR_PATH CONTAINER_DRIVER_ROOT", "flags.plugin.containerDriverRoot",
        help="where the driver root is mounted for this process")
    host_root: str | None = setting(
        _unless_empty(values.absolute_path), "", "host-root", "DEVICE_API_HOST_ROOT",
        help="where the host's / is mounted for this process, which then looks for the driver root there")
    pass_device_specs: bool = setting(
        values.boolean, "false", "pass-device-specs", "PASS_DEVICE_SPECS", "flags.plugin.passDeviceSpecs",
        help="also hand the kubelet the device nodes")
    device_list_strategies: tuple[str, ...] = setting(
        values.some_of("envvar", "volume-mounts", "cdi-annotations", "cdi-cri"), "envvar", "device-list-strategy",
        "DEVICE_LIST_STRATEGY", "flags.plugin.deviceListStrategy", repeats=True,
        help="how the runtime learns a container's devices: any of envvar, volume-mounts, cdi-annotations, cdi-cri")
    device_id_strategy: str = setting(
        values.one_of("uuid", "index"), "uuid", "device-id-strategy", "DEVICE_ID_STRATEGY",
        "flags.plugin.deviceIDStrategy", help="how devices are named to the runtime: uuid or index")
    gdrcopy_enabled: bool = setting(
        values.boolean, "false", "gdrcopy-enabled", "GDRCOPY_ENABLED", "flags.gdrcopyEnabled",
        help="give GDRCopy to every container that gets a GPU")
    gds_enabled: bool = setting(
        values.boolean, "false", "gds-enabled", "GDS_ENABLED", "flags.gdsEnabled",
        help="give GPUDirect Storage to every container that gets a GPU")
    mofed_enabled: bool = setting(
        values.boolean, "false", "mofed-enabled", "MOFED_ENABLED", "flags.mofedEnabled",
        help="give every RDMA device to every container that gets a GPU")
    cdi_annotation_prefix: str = setting(
        values.annotation_prefix, "cdi.k8s.io/", "cdi-annotation-prefix", "CDI_ANNOTATION_PREFIX",
        "flags.plugin.cdiAnnotationPrefix", help="the prefix of the annotation that names CDI devices")
    cdi_hook_path: str = setting(
        values.absolute_path, "/usr/bin/nvidia-ctk", "nvidia-cdi-hook-path nvidia-ctk-path",
        "NVIDIA_CDI_HOOK_PATH NVIDIA_CTK_PATH", "flags.plugin.nvidiaCTKPath",
        help="the host's program for CDI hooks")
    cdi_feature_flags: tuple[str, ...] = setting(
        values.words, "", "cdi-feature-flags", "CDI_FEATURE_FLAGS", repeats=True,
        help=f"any of {', '.join(CDI_FEATURE_FLAGS[:3])}")
    cdi_disabled_hooks: tuple[str, ...] = setting(
        values.words, "", "cdi-disable-hooks", "CDI_DISABLE_HOOKS", repeats=True,
        help="hooks to leave out of CDI specs, or all")
    mps_root: str | None = setting(
        _unless_empty(values.absolute_path), "", "mps-root", "MPS_ROOT", "flags.mpsRoot",
        help="the host folder of the MPS control daemon")
    allocation_policy: str = setting(
        values.one_of("distributed", "packed"), "distributed", "shared-devices-allocation-policy",
        "SHARED_DEVICES_ALLOCATION_POLICY", "flags.plugin.sharedDevicesAllocationPolicy",
        help="which replicas to prefer: distributed (the least used GPU) or packed (the most used)")
    discovery_strategy: str = setting(
        values.one_of("auto", "nvml", "tegra"), "auto", "device-discovery-strategy", "DEVICE_DISCOVERY_STRATEGY",
        "flags.deviceDiscoveryStrategy", help="auto or nvml; tegra is refused")
    imex_channels: tuple[str, ...] = setting(
        values.imex_channels, "", "imex-channel-ids", "IMEX_CHANNEL_IDS", "imex.channelIDs", repeats=True,
        help="the IMEX channel to give every container: 0, or none")
    imex_required: bool = setting(
        values.boolean, "false", "imex-required", "IMEX_REQUIRED", "imex.required",
        help="refuse to start without that channel")
    naming: Naming = dataclasses.field(default_factory=Naming)
    sharing: Sharing = dataclasses.field(default_factory=Sharing)
    checks: CheckRules = dataclasses.field(default_factory=CheckRules)
    # fmt: on

    @property
    def uses_cdi(self) -> bool:
        return self.dra or not CDI_STRATEGIES.isdisjoint(self.device_list_strategies)

    @property
    def exits_without_a_driver(self) -> bool:
        """A DRA driver never does, since pods that have claims cannot end without it."""
        return self.fail_on_init_error and not self.dra

    @property
    def mig_offering(self) -> str:
        """The effective MIG strategy. DRA always offers each MIG device under its own profile, as `mixed` does."""
        return "mixed" if self.dra else self.mig_strategy

    @property
    def host_dev_root(self) -> str:
        return self.dev_root or self.driver_root

    @property
    def node(self) -> str:
        return self.node_name or socket.gethostname()

    @property
    def plugin_kubelet(self) -> Path | None:
        """The kubelet socket at which our device plugin registers, or None if the plugin is off."""
        return None if self.dra else self.kubelet_socket

    @property
    def plugins_folder(self) -> Path:
        """The folder of the kubelet's device plugin sockets, even when our own plugin is off."""
        if self.kubelet_socket:
            return self.kubelet_socket.parent
        if self.pod_resources_socket:
            return self.pod_resources_socket.parent.parent / _PLUGINS_FOLDER.name
        return _PLUGINS_FOLDER

    @property
    def holders_socket(self) -> Path:
        """The kubelet's pod-resources socket."""
        return self.pod_resources_socket or self.plugins_folder.parent / "pod-resources/kubelet.sock"

    @property
    def registry_folder(self) -> Path:
        return self.plugins_registry or self.holders_socket.parent.parent / "plugins_registry"

    @property
    def enabled_auxiliaries(self) -> list[str]:
        return [*self.bundled_auxiliaries, *self.auxiliary_resources]

    @property
    def bundled_auxiliaries(self) -> list[str]:
        """The auxiliary devices that every container with a GPU gets without requesting them."""
        enabled = (name for name in AUXILIARY_NAMES if getattr(self, f"{name}_enabled"))
        return [name for name in enabled if name not in self.auxiliary_resources]


def options_of(settings: Any) -> dict[str, Option]:
    """Returns the options of a dataclass whose fields were declared with `setting`, by field name."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(settings) if field.metadata}


OPTIONS = options_of(Settings)
