"""The command line of `device-controller`."""

import click

from deviceapi_controller._manager import PROGRAM, build_manager
from deviceapi_controller._pace import REQUESTS_PER_SECOND


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--namespace",
    envvar="POD_NAMESPACE",
    show_envvar=True,
    required=True,
    help="The namespace of the agents' Leases. Nodes whose agents run in another are left alone.",
)
@click.option(
    "--leader-lease",
    metavar="NAME",
    default=PROGRAM,
    show_default=True,
    help="The Lease in that namespace by which the replicas elect their leader.",
)
@click.option(
    "--requests-per-second",
    type=click.IntRange(1, 1000),
    default=REQUESTS_PER_SECOND,
    show_default=True,
    help="The most reads and writes that it makes for silent nodes, after a burst of four seconds' worth.",
)
@click.option("--metrics-bind-address", default="", help="HOST:PORT or :PORT for /metrics, /healthz and /readyz.")
@click.version_option(package_name="node-device-api", message="%(prog)s %(version)s")
def device_controller(namespace: str, leader_lease: str, requests_per_second: int, metrics_bind_address: str) -> None:
    """Mark the mirrors, the condition and the health label of each silent node Unknown.

    It finds the cluster by $KUBECONFIG, or else as its pod's service account.
    """
    try:
        manager = build_manager(
            namespace,
            leader_lease=leader_lease,
            requests_per_second=requests_per_second,
            metrics_bind_address=metrics_bind_address,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    manager.run()
