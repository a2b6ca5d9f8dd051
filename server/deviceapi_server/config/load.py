"""Works out each setting: a flag beats a variable, and a variable beats the config file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from deviceapi.internal.runtime.text import quote
from deviceapi_server.config.settings import CDI_FEATURE_FLAGS, CDI_HOOKS, OPTIONS, Option, Settings
from deviceapi_server.system.errors import SetupError


@dataclass(frozen=True)
class Sources:
    flags: Mapping[str, object]
    """By setting. None for a flag that was not given."""
    variables: Mapping[str, str]
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Those that differ from device-apiserver's."""


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    origins: dict[str, str]
    warnings: list[str]
    file_text: str | None = field(default=None, compare=False)
    """What the config file said, if there is one."""
    in_file: Mapping[str, object] = field(default_factory=dict, compare=False)
    """The same, by dotted key."""

    def name(self, setting: str) -> str:
        return f"{OPTIONS[setting].flags[0]} (from {self.origins[setting]})"

    def describe(self) -> Iterator[tuple[str, str, str]]:
        """Each setting's name, effective value and origin."""
        for name, origin in self.origins.items():
            value = getattr(self.settings, name)
            if type(value) is tuple:  # A named one has words of its own.
                value = (":" if name == "metrics_bind_address" else ",").join(map(str, value))
            elif name == "datastore":
                value = f"sqlite://{value}" if value else "memory"
            shown = str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)
            yield OPTIONS[name].flags[0].removeprefix("--") if name in OPTIONS else name, shown, origin


def resolve_setting(name: str, sources: Sources) -> Any:
    """For one that has no key in the config file."""
    return resolve(name, OPTIONS[name], sources, {}, "")[0]


def load(sources: Sources, file_instead: str = "") -> Configuration:
    configuration = read_settings(sources, file_instead)
    _check_together(configuration)
    configuration.warnings.extend(_warnings_about(configuration))
    return configuration


def read_settings(sources: Sources, file_instead: str = "") -> Configuration:
    """Without asking whether a server could run on them."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    path = file_instead or resolve_setting("config_file", sources)
    file = None
    if path:
        from deviceapi_server.config.file import read_config_file  # Only a node with a file pays for YAML at the start.

        file = read_config_file(path)
    in_file = file.values if file else {}
    for name, option in OPTIONS.items():
        values[name], origins[name] = resolve(name, option, sources, in_file, path)
    origins["sharing"] = f"sharing in {path}" if "sharing" in in_file else "the default"
    if file is None:
        return Configuration(Settings(**values), origins, [])

    from deviceapi_server.config.resources import read_resources

    naming, sharing = read_resources(file, per_gpu=values["per_gpu_resources"])
    if naming.gpus or naming.mig:
        origins["naming"] = f"resources in {path}"
    if "health.checks" in in_file:
        origins["checks"] = f"health.checks in {path}"
    settings = Settings(**values, naming=naming, sharing=sharing, checks=file.checks)
    return Configuration(settings, origins, file.warnings, file.text, in_file)


def resolve(name: str, option: Option, sources: Sources, in_file: Mapping[str, object], path: str) -> tuple[Any, str]:
    """Its value, and where that is from."""
    default = (sources.defaults.get(name, option.default), "the default")
    candidates = [
        (sources.flags.get(name), "the command line"),
        *((sources.variables.get(variable), f"the variable {variable}") for variable in option.variables),
        (in_file.get(option.key), f"{option.key} in {path}"),
    ]
    # Templates often leave a variable empty. That says nothing, unless emptiness means something for this setting.
    given = (each for each in candidates if each[0] is not None and (each[0] != "" or option.may_be_empty))
    value, origin = next(given, default)
    try:
        return option.parse(value), origin
    except ValueError as error:
        raise SetupError(f"{option.flags[0]} (from {origin}): {error}") from None


def _check_together(configuration: Configuration) -> None:
    settings = configuration.settings
    name = configuration.name
    if not settings.device_list_strategies:
        raise SetupError(f"{name('device_list_strategies')}: name at least one, or no container would get its GPUs")
    if settings.discovery_strategy == "tegra":
        raise SetupError(f"{name('discovery_strategy')}: Tegra is not supported; keep NVIDIA's device plugin there")
    if settings.dra and (settings.sharing.rules or settings.naming.gpus or settings.naming.mig):
        raise SetupError(
            f"{name('dra')}: the config file's sharing and resources are for the device plugin; remove them"
        )
    if settings.sharing.mps and settings.mig_strategy == "mixed":
        raise SetupError(f"{name('mig_strategy')}: mixed cannot be used with MPS sharing; use none")
    if settings.sharing.mps and not settings.mps_root:
        raise SetupError(
            "sharing.mps needs --mps-root, the host folder of the MPS control daemon, such as /run/nvidia/mps"
        )
    if settings.read_only_bind_address == settings.bind_address:
        raise SetupError(f"{name('read_only_bind_address')}: it is the main socket; give it a folder of its own")
    if settings.share_api_with_pods:
        _check_shared_folder(configuration)
    if settings.kubelet_socket and settings.kubelet_socket.parent == settings.bind_address.parent:
        raise SetupError(
            f"{name('bind_address')}: the kubelet deletes every socket in {settings.bind_address.parent} "
            "when it starts; use another folder"
        )


def _check_shared_folder(configuration: Configuration) -> None:
    settings = configuration.settings
    flag = configuration.name("share_api_with_pods")
    if settings.read_only_bind_address is None:
        raise SetupError(f"{flag}: it shares the read-only socket, so set --read-only-bind-address too")
    folder = settings.read_only_bind_address.parent.resolve()
    private = (settings.bind_address, settings.datastore, settings.kubelet_socket, settings.holders_socket)
    if exposed := next((path for path in private if path and path.resolve().is_relative_to(folder)), None):
        raise SetupError(f"{flag}: pods would also get {exposed}; give the read-only socket a folder of its own")


def _warnings_about(configuration: Configuration) -> Iterator[str]:
    settings = configuration.settings
    name = configuration.name
    for setting in ("disabled_xids", "enabled_xids"):
        for entry in getattr(settings, setting):
            if not re.fullmatch(r"[0-9]{1,19}|all|xids", entry.lower()):
                yield f"{name(setting)}: {quote(entry)} is neither an Xid's number nor all, and is ignored"
    for setting, known in (("cdi_feature_flags", CDI_FEATURE_FLAGS), ("cdi_disabled_hooks", CDI_HOOKS)):
        for entry in getattr(settings, setting):
            if entry not in known:
                yield f"{name(setting)}: {quote(entry)} is not one of {', '.join(known)}, and is ignored"
    for auxiliary in settings.auxiliary_resources:
        if getattr(settings, f"{auxiliary}_enabled"):
            yield (
                f"{name(f'{auxiliary}_enabled')} is overridden by {name('auxiliary_resources')}: "
                f"only pods that request nvidia.com/{auxiliary} get it"
            )
