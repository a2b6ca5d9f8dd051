"""The calls that a job makes. GPUs come as wire messages, by UUID."""

from collections.abc import Iterator
from pathlib import Path

from deviceapi.wire.device_v1alpha1 import GPU_KIND, EventNote, Gpu
from deviceapi_client.job._calls import Call

_ANSWER_SECONDS = 5.0
_DISCOVERED = {"field_selector": "status.discovered=true"}


def list_gpus(path: Path) -> dict[str, Gpu]:
    rpc = GPU_KIND.rpcs["list"]
    with Call(path, _ANSWER_SECONDS) as call:
        listed = next(call.responses(rpc, rpc.request(opts=_DISCOVERED))).gpu_list.items
    return {gpu.metadata.name: gpu for gpu in listed}


def add_event(path: Path, gpu_uuid: str, note: EventNote) -> None:
    rpc = GPU_KIND.rpcs["add_event"]
    with Call(path, _ANSWER_SECONDS) as call:
        next(call.responses(rpc, rpc.request(name=gpu_uuid, input=note)))


def watch_gpus(call: Call) -> Iterator[dict[str, Gpu]]:
    """Yields all GPUs once the server has sent them, and again after each change, so that no brief state is missed."""
    rpc = GPU_KIND.rpcs["watch_batches"]
    gpus = dict[str, Gpu]()
    has_synced = False
    for batch in call.responses(rpc, rpc.request(opts=_DISCOVERED)):
        for event in batch.events:
            gpus[event.object.metadata.name] = event.object
            if event.type == "DELETED":
                del gpus[event.object.metadata.name]
            if has_synced:
                yield gpus
        if batch.resource_version and not has_synced:
            has_synced = True
            yield gpus
