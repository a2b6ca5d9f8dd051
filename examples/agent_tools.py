"""What the deployable agents share: running until SIGTERM, running a command, and evicting a GPU's pods."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from http import HTTPStatus
from typing import Any, Protocol

from deviceapi.errors import ApiError
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Controller

log = logging.getLogger("agent")


def run_agent(main: Coroutine[Any, Any, None]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        asyncio.run(main)
    except ApiError as error:
        sys.exit(str(error))


async def run_until_signalled(controller: Controller) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, controller.stop)
    await controller.run()


async def succeeds(command: Sequence[str], variables: Mapping[str, str]) -> bool:
    process = await asyncio.create_subprocess_exec(*command, env={**os.environ, **variables})
    try:
        return await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


@contextlib.asynccontextmanager
async def core_api() -> AsyncIterator[Any]:
    """The cluster's CoreV1Api, by $KUBECONFIG or else by the pod's service account."""
    from kubernetes.aio import client, config

    # Python 3.13 would refuse the CA of an older cluster, which has no key identifiers. kubectl takes it.
    configuration = client.Configuration()
    configuration.disable_strict_ssl_verification = True
    try:
        if os.pathsep in os.environ.get("KUBECONFIG", ""):
            sys.exit("set KUBECONFIG to one file: of several, the kubernetes package and kubectl pick other clusters")
        elif "KUBECONFIG" in os.environ:
            await config.load_kube_config(client_configuration=configuration)
        else:
            config.load_incluster_config(configuration)
    except config.ConfigException as error:
        sys.exit(f"cannot reach the cluster: {error}; run in a pod, or set KUBECONFIG")
    async with client.ApiClient(configuration) as api:
        yield client.CoreV1Api(api)


class Drain(Protocol):
    async def __call__(self, gpu: Gpu) -> None:
        """Asks the pods on a GPU to go. It is called again while any is left."""


def evicting_through(core: Any) -> Drain:
    """Takes the rights to get pods and to create pods/eviction."""
    from kubernetes.aio import client

    async def drain(gpu: Gpu) -> None:
        for held in {
            (each.namespace, each.pod): each for each in gpu.status.allocations if each.confirmed_time
        }.values():
            try:
                pod = (await core.read_namespaced_pod(held.pod, held.namespace)).metadata
                # The kubelet names pods but gives no uid. One made since it last confirmed this is only a namesake.
                if pod.deletion_timestamp or pod.creation_timestamp > held.confirmed_time:
                    continue
                eviction = client.V1Eviction(
                    metadata=client.V1ObjectMeta(name=held.pod, namespace=held.namespace),
                    delete_options=client.V1DeleteOptions(preconditions=client.V1Preconditions(uid=pod.uid)),
                )
                await core.create_namespaced_pod_eviction(held.pod, held.namespace, eviction)
                log.info("Evicted %s/%s from %s", held.namespace, held.pod, gpu.metadata.name)
            except client.ApiException as error:
                # Gone, replaced, or held back for now by a disruption budget.
                if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS):
                    raise

    return drain
