"""Parses the parts of a ResourceClaim that Prepare needs."""

from collections.abc import Iterator
from typing import Any

import msgspec

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.resource_claims import AllocationResult, allocation_results
from deviceapi_server.dra.configs import DeviceConfig
from deviceapi_server.dra.offers import TAINT
from deviceapi_server.node.model.claims import DRIVER


class _Struct(msgspec.Struct, rename="camel", frozen=True):
    pass


class _Toleration(_Struct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def covers(self, value: str) -> bool:
        return (
            self.key in ("", TAINT)
            and self.effect in ("", "NoSchedule")
            and (self.operator == "Exists" or self.value == value)
        )


class _DeviceRequest(_Struct, frozen=True):
    """A request's `exactly`, or one alternative of its `firstAvailable`."""

    name: str = ""
    tolerations: tuple[_Toleration, ...] = ()


class _Request(_Struct, frozen=True):
    name: str
    exactly: _DeviceRequest | None = None
    first_available: tuple[_DeviceRequest, ...] = ()


class _Opaque(_Struct, frozen=True):
    """A config's parameters, in a format that only the named driver defines."""

    driver: str = ""
    parameters: Any = None


class _Config(_Struct, frozen=True):
    """One config of the allocation, which comes from the claim or from its device class."""

    source: str = ""
    requests: tuple[str, ...] = ()
    opaque: _Opaque = _Opaque()


class ResourceClaim:
    """A claim as read from the cluster, reduced to the results and configs for our driver."""

    def __init__(self, document: dict[str, Any]) -> None:
        status = document.get("status", {})
        allocated = status.get("allocation", {}).get("devices", {})
        try:
            self._requests = msgspec.convert(document["spec"].get("devices", {}).get("requests") or [], list[_Request])
            configs = msgspec.convert(allocated.get("config", []), list[_Config])
        except msgspec.ValidationError as error:
            raise Invalid(f"the claim cannot be read: {error}") from None
        self.uid: str = document["metadata"]["uid"]
        self.is_allocated = "allocation" in status
        users = status.get("reservedFor", ())
        self.pods = {user["name"]: user.get("uid", "") for user in users if user.get("resource") == "pods"}
        owners = document["metadata"].get("ownerReferences", ())
        self.owner_uid: str = next((owner["uid"] for owner in owners if owner.get("kind") == "Pod"), "")
        self.results = [result for result in allocation_results(document) if result.driver == DRIVER]
        # The last config wins, so sort the claim's own after its class's.
        self._configs = sorted(
            (config for config in configs if config.opaque.driver == DRIVER),
            key=lambda config: config.source == "FromClaim",
        )

    def tolerates(self, result: AllocationResult, value: str) -> bool:
        """Returns whether the request tolerates our taint with this value.

        It reads the spec, because Kubernetes 1.34 does not copy tolerations into the result.
        """
        return any(
            toleration.covers(value) for request in self._requests_for(result) for toleration in request.tolerations
        )

    def time_slice_interval(self, result: AllocationResult, type: str) -> str:
        """Returns the interval that the claim's configs choose for this device, or an empty string for the default.

        Raises an error if they ask for anything that we do not support.
        """
        chosen = None
        for config in self._configs:
            parsed = DeviceConfig.parse(config.opaque.parameters)
            is_named = not {result.request, result.main_request}.isdisjoint(config.requests)
            fits = parsed.device_type == type
            if is_named and not fits:
                raise Invalid(
                    f"a {parsed.kind} cannot apply to the request {result.request}, which got {result.device}"
                )
            if fits and (is_named or not config.requests):
                chosen = parsed
        return chosen.time_slice_interval() if chosen else ""

    def _requests_for(self, result: AllocationResult) -> Iterator[_DeviceRequest]:
        for request in self._requests:
            if request.name != result.main_request:
                continue
            yield from (sub for sub in request.first_available if f"{request.name}/{sub.name}" == result.request)
            if request.exactly:
                yield request.exactly
