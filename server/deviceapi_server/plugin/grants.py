"""Fills in an Allocate response: what the runtime must add to a container, under each device list strategy."""

import uuid
from collections.abc import Iterable, Sequence

from deviceapi.internal.vocabulary import DEVICE_MOUNTS, VISIBLE_DEVICES
from deviceapi.wire.device_plugin_v1beta1 import Grant
from deviceapi_server.config.settings import CDI_STRATEGIES, Settings
from deviceapi_server.driver.files.specs import device_name
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.devices import Device
from deviceapi_server.plugin import mps
from deviceapi_server.plugin.offers import Offer


def grant_gpus(grant: Grant, allocatable: Allocatable, offer: Offer, devices: Sequence[Device]) -> None:
    settings = allocatable.settings
    channels = allocatable.imex_channels
    strategies = settings.device_list_strategies
    bundled = settings.bundled_auxiliaries
    names = list(dict.fromkeys(device.name(settings.device_id_strategy) for device in devices))
    for auxiliary in bundled:
        grant.envs[f"NVIDIA_{auxiliary.upper()}"] = "enabled"
    if settings.sharing.mps and offer.shared:
        mps.grant(grant, settings, offer.resource)
    if settings.uses_cdi:
        cdi_names = [device_name("gpu", name) for name in names]
        cdi_names += [device_name("imex-channel", channel) for channel in channels]
        cdi_names += [device_name(name, "all") for name in bundled if not allocatable.auxiliaries[name].problem]
        _add_cdi_devices(grant, settings, cdi_names)
    if "envvar" in strategies:
        grant.envs[VISIBLE_DEVICES] = ",".join(names)
        if channels:
            grant.envs["NVIDIA_IMEX_CHANNELS"] = ",".join(channels)
    if "volume-mounts" in strategies:
        grant.envs[VISIBLE_DEVICES] = DEVICE_MOUNTS
        for name in (*names, *(f"imex/{channel}" for channel in channels)):
            grant.mounts.add(container_path=f"{DEVICE_MOUNTS}/{name}", host_path="/dev/null")
    if settings.pass_device_specs and not CDI_STRATEGIES.issuperset(strategies):
        paths = [*allocatable.control_nodes, *(path for device in devices for path in device.nodes)]
        _add_device_specs(grant, allocatable, [*paths, *(node.path for node in channels.values())])


def grant_auxiliary(grant: Grant, allocatable: Allocatable, name: str) -> None:
    grant.envs[f"NVIDIA_{name.upper()}"] = "enabled"
    if allocatable.settings.uses_cdi:
        _add_cdi_devices(grant, allocatable.settings, [device_name(name, "all")])
        return
    # CDI cannot be used here: its spec sets NVIDIA_VISIBLE_DEVICES=void, which would hide the container's GPUs.
    edits = allocatable.auxiliaries[name].edits
    _add_device_specs(grant, allocatable, [node.path for node in edits.nodes])
    for mount in edits.mounts:
        grant.mounts.add(container_path=mount.path, host_path=mount.host_path, read_only=True)


def _add_cdi_devices(grant: Grant, settings: Settings, names: list[str]) -> None:
    if names and "cdi-annotations" in settings.device_list_strategies:
        # The kubelet merges the annotations of a container's resources, so each needs a key of its own.
        grant.annotations[f"{settings.cdi_annotation_prefix}nvidia-device-plugin_{uuid.uuid4()}"] = ",".join(names)
    if "cdi-cri" in settings.device_list_strategies:
        for name in names:
            grant.cdi_devices.add(name=name)


def _add_device_specs(grant: Grant, allocatable: Allocatable, paths: Iterable[str]) -> None:
    for path in dict.fromkeys(paths):
        grant.devices.add(container_path=path, host_path=allocatable.device_spec_path(path), permissions="rw")
