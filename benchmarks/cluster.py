"""A real kube-apiserver and etcd on loopback, with a Gpu custom resource."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kubernetes import client

from benchmarks.common import WATCHERS, WRITERS
from tests.support.api_server import ApiServer, api_server, once_it_works

KIND = ("device.nvidia.com", "v1alpha1", "gpus")


@contextlib.contextmanager
def cluster() -> Iterator[tuple[Any, ApiServer]]:
    """Gives a `CustomObjectsApi`, and the server."""
    with api_server() as server:
        yield _define_kind(official_client(server)), server


def official_client(server: ApiServer) -> Any:
    configuration = client.Configuration(host=server.url, ssl_ca_cert=str(server.certificate))
    configuration.connection_pool_maxsize = WATCHERS + WRITERS
    return client.ApiClient(configuration, header_name="Authorization", header_value=f"Bearer {server.admin_token}")


def _define_kind(api: Any) -> Any:
    group, version, plural = KIND
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": {"kind": "Gpu", "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    once_it_works(lambda: client.ApiextensionsV1Api(api).create_custom_resource_definition(definition))
    custom = client.CustomObjectsApi(api)
    once_it_works(lambda: custom.list_cluster_custom_object(*KIND))
    return custom
