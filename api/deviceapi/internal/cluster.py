"""The connection to a cluster. It needs the `kubernetes` extra."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

import yaml
from kubernetes.aio import client, config

from deviceapi.errors import Invalid
from deviceapi.internal.kubeconfig import current_context


@contextlib.asynccontextmanager
async def connect() -> AsyncIterator[client.ApiClient]:
    """The cluster's API: by $KUBECONFIG, else as the pod's service account, else by ~/.kube/config."""
    configuration = client.Configuration()
    # Python 3.13 would refuse the CA of an older cluster, which has no key identifiers. kubectl takes it.
    configuration.disable_strict_ssl_verification = True
    try:
        if not os.environ.get("KUBECONFIG") and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        else:
            paths = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
            await config.load_kube_config(paths, current_context(paths), configuration)  # type: ignore[no-untyped-call]
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError, ValueError, AttributeError) as error:
        raise Invalid(f"cannot tell how to reach the cluster: {error}; run in a pod, or set KUBECONFIG") from None
    async with client.ApiClient(configuration) as api:
        yield api
