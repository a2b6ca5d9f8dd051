"""Resolves and validates the settings. A flag overrides an environment variable, which overrides the config file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from deviceapi.internal.runtime.text import quote
from deviceapi_server.config.settings import CDI_FEATURE_FLAGS, CDI_HOOKS, MAX_DRA_REPLICAS, OPTIONS, Option, Settings
from deviceapi_server.system.errors import SetupError


@dataclass(frozen=True)
class Sources:
    """The inputs from which settings are resolved, apart from the config file."""

    flags: Mapping[str, object]
    """The command line's values by setting name, with None for a flag that was not given."""
    variables: Mapping[str, str]
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Defaults that replace device-apiserver's own, as the fake server's do."""


@dataclass(frozen=True)
class Configuration:
    """The resolved settings, with the origin of each and any warnings about them."""

    settings: Settings
    origins: dict[str, str]
    warnings: list[str]
    file_text: str | None = field(default=None, compare=False)
    """The config file's content, if there is a file."""
    in_file: Mapping[str, object] = field(default_factory=dict, compare=False)
    """The config file's values, by dotted key."""

    def name(self, setting: str) -> str:
        """Names a setting for an error message: its flag, and where its value came from."""
        return f"{OPTIONS[setting].flags[0]} (from {self.origins[setting]})"

    def describe(self) -> Iterator[tuple[str, str, str]]:
        """Yields each setting's name, effective value and origin."""
        for name, origin in self.origins.items():
            value = getattr(self.settings, name)
            if type(value) is tuple:  # Not isinstance, because the named tuples have their own __str__.
                value = (":" if name == "metrics_bind_address" else ",").join(map(str, value))
            elif name == "datastore":
                value = f"sqlite://{value}" if value else "memory"
            elif isinstance(value, bool):
                value = str(value).lower()
            shown = "" if value is None else str(value)
            yield OPTIONS[name].flags[0].removeprefix("--") if name in OPTIONS else name, shown, origin


def resolve_setting(name: str, sources: Sources) -> Any:
    """Returns the value of one setting that has no key in the config file, without reading that file."""
    return resolve(name, OPTIONS[name], sources, {}, "")[0]


def load(sources: Sources, file_instead: str = "") -> Configuration:
    """Resolves the settings and checks them against each other. `file_instead` replaces --config-file."""
    configuration = read_settings(sources, file_instead)
    _check_together(configuration)
    configuration.warnings.extend(_warnings_about(configuration))
    return configuration


def read_settings(sources: Sources, file_instead: str = "") -> Configuration:
    """Resolves the settings without checking that a server could run on them together."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    path = file_instead or resolve_setting("config_file", sources)
    file = None
    if path:
        # Imported late, so that a node without a config file does not load YAML.
        from deviceapi_server.config.file import read_config_file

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
    """Returns one setting's parsed value and its origin."""
    default = (sources.defaults.get(name, option.default), "the default")
    candidates = [
        (sources.flags.get(name), "the command line"),
        *((sources.variables.get(variable), f"the variable {variable}") for variable in option.variables),
        (in_file.get(option.key), f"{option.key} in {path}"),
    ]
    # Templates often leave a variable empty, so an empty value counts as unset unless the setting gives it a meaning.
    given = (
        (value, origin) for value, origin in candidates if value is not None and (value != "" or option.may_be_empty)
    )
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
    if settings.dra and (problem := _what_dra_lacks(settings)):
        raise SetupError(f"{name('dra')}: {problem}")
    if settings.sharing.mps and settings.mig_strategy == "mixed":
        raise SetupError(f"{name('mig_strategy')}: mixed cannot be used with MPS sharing; use none")
    if settings.sharing.mps and not settings.mps_root:
        raise SetupError(
            "sharing.mps needs --mps-root, the host folder of the MPS control daemon, such as /run/nvidia/mps"
        )
    if settings.read_only_bind_address == settings.bind_address:
        raise SetupError(f"{name('read_only_bind_address')}: it is the main socket; give it a folder of its own")
    if settings.kubelet_socket and settings.kubelet_socket.parent == settings.bind_address.parent:
        raise SetupError(
            f"{name('bind_address')}: the kubelet deletes every socket in {settings.bind_address.parent} "
            "when it starts; use another folder"
        )


def _what_dra_lacks(settings: Settings) -> str:
    rules = settings.sharing.rules
    if settings.sharing.mps:
        return "sharing.mps is for the device plugin; use sharing.timeSlicing"
    is_renamed = any(rule.offered_as not in (rule.resource, f"{rule.resource}.shared") for rule in rules)
    if is_renamed or settings.naming.gpus or settings.naming.mig:
        return "resources and rename are for the device plugin; remove them, and let claims select by attribute"
    if any(rule.replicas > MAX_DRA_REPLICAS for rule in rules):
        return f"sharing.timeSlicing may have at most {MAX_DRA_REPLICAS} replicas of a device"
    return ""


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
