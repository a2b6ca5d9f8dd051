"""As much of a ResourceClaim as Prepare reads."""

from collections.abc import Iterator
from typing import Any

import msgspec

from deviceapi.errors import FailedPrecondition, Invalid
from deviceapi.internal.runtime.text import quote
from deviceapi_server.dra.offers import TAINT
from deviceapi_server.node.model.claims import DRIVER

_CONFIG_VERSION = "resource.nvidia.com/v1beta1"
_CONFIG_KINDS = {"GpuConfig": "gpu", "MigDeviceConfig": "mig"}


class _Part(msgspec.Struct, rename="camel", frozen=True):
    pass


class _Toleration(_Part, frozen=True):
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


class _Terms(_Part, frozen=True):
    name: str = ""
    tolerations: tuple[_Toleration, ...] = ()


class _Request(_Part, frozen=True):
    name: str
    exactly: _Terms | None = None
    first_available: tuple[_Terms, ...] = ()


class Result(_Part, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False

    @property
    def main_request(self) -> str:
        """The kubelet knows no subrequests."""
        return self.request.partition("/")[0]


class _Opaque(_Part, frozen=True):
    driver: str = ""
    parameters: Any = None


class _Config(_Part, frozen=True):
    source: str = ""
    requests: tuple[str, ...] = ()
    opaque: _Opaque = _Opaque()


class ResourceClaim:
    def __init__(self, document: dict[str, Any]) -> None:
        status = document.get("status", {})
        allocated = status.get("allocation", {}).get("devices", {})
        try:
            self._requests = msgspec.convert(document["spec"].get("devices", {}).get("requests") or [], list[_Request])
            results = msgspec.convert(allocated.get("results", []), list[Result])
            configs = msgspec.convert(allocated.get("config", []), list[_Config])
        except msgspec.ValidationError as error:
            raise Invalid(f"the claim cannot be read: {error}") from None
        self.uid: str = document["metadata"]["uid"]
        self.is_allocated = "allocation" in status
        users = status.get("reservedFor", ())
        self.pods = {each["name"]: each.get("uid", "") for each in users if each.get("resource") == "pods"}
        self.results = [each for each in results if each.driver == DRIVER]
        # A claim's beats a class's, and a later an earlier.
        self._configs = sorted(
            (each for each in configs if each.opaque.driver == DRIVER), key=lambda each: each.source == "FromClaim"
        )

    def tolerates(self, result: Result, value: str) -> bool:
        """From the spec, since Kubernetes 1.34 does not copy tolerations to the result."""
        return any(each.covers(value) for terms in self._terms_of(result) for each in terms.tolerations)

    def check_config(self, result: Result, type: str) -> None:
        """Raises an error that names whatever is asked for and not done."""
        chosen: dict[str, Any] = {}
        for config in self._configs:
            parameters = _checked(config.opaque.parameters)
            is_named = not {result.request, result.main_request}.isdisjoint(config.requests)
            fits = _CONFIG_KINDS.get(parameters["kind"]) == type
            if is_named and not fits:
                raise Invalid(
                    f"a {parameters['kind']} cannot apply to the request {result.request}, which got {result.device}"
                )
            if fits and (is_named or not config.requests):
                chosen = parameters
        if sharing := chosen.get("sharing"):
            strategy = quote(str(sharing.get("strategy", ""))) if isinstance(sharing, dict) else "of any strategy"
            remedy = f"remove it from the {chosen['kind']}, and let the pods share one claim"
            raise FailedPrecondition(f"sharing {strategy} is not supported; {remedy}")

    def _terms_of(self, result: Result) -> Iterator[_Terms]:
        for request in (each for each in self._requests if each.name == result.main_request):
            yield from (each for each in request.first_available if f"{request.name}/{each.name}" == result.request)
            yield from filter(None, [request.exactly])


def _checked(parameters: object) -> dict[str, Any]:
    if not isinstance(parameters, dict) or parameters.get("apiVersion") != _CONFIG_VERSION:
        raise Invalid(f"a config for {DRIVER} must have the apiVersion {_CONFIG_VERSION}")
    kind = str(parameters.get("kind"))
    if kind not in _CONFIG_KINDS:
        raise FailedPrecondition(f"the config {quote(kind)} is not supported; there are {' and '.join(_CONFIG_KINDS)}")
    if unknown := parameters.keys() - {"apiVersion", "kind", "sharing"}:
        raise Invalid(f"the {kind} has the unknown field {quote(min(unknown))}")
    return parameters
