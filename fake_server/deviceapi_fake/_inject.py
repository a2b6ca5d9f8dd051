"""`device-fake-server inject`: the fault controls of a fake server in another process."""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import grpc

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.addresses import TARGET_VARIABLE, socket_path
from deviceapi.internal.runtime.sockets import call_once
from deviceapi_fake._node import SimulatedNode
from deviceapi_fake._settling import catch_up
from deviceapi_server.app.server import Server
from deviceapi_server.system import grpc_handlers

_SERVICE = "deviceapi.fake.Faults"
_FAULTS: dict[str, tuple[Callable[..., None], str]] = {
    "xid": (SimulatedNode.raise_xid, "raise an Xid"),
    "vitals": (SimulatedNode.set_vitals, "change its vitals or readings"),
    "kernel-log": (SimulatedNode.write_kernel_log, "have the simulated kernel log a line"),
    "lose": (SimulatedNode.lose, "make the driver call the GPU lost"),
    "require-reset": (SimulatedNode.require_recovery, "make the driver ask for a reset"),
    "reset": (SimulatedNode.reset, "cure a GPU that is lost or asks for a reset"),
    "unplug": (SimulatedNode.unplug, "make the driver stop listing the GPU"),
    "plug": (SimulatedNode.plug, "bring back an unplugged GPU"),
    "nic": (lambda node, nic, values: node.network.set(nic, values), "change a port's state, rate or counters"),
    "unplug-nic": (lambda node, nic: node.network.unplug(nic), "make an RDMA device vanish"),
    "plug-nic": (lambda node, nic: node.network.plug(nic), "bring back an unplugged RDMA device"),
}


def control_socket(api_socket: Path) -> Path:
    return api_socket.with_suffix(".ctl")


def control_server(server: Server, node: SimulatedNode) -> grpc.aio.Server:
    async def inject(request: bytes) -> bytes:
        try:
            fault, *arguments = json.loads(request)
            if fault == "nic":  # A counter's rise shows only against an earlier reading.
                await catch_up(server, node)
            _FAULTS[fault][0](node, *arguments)
        except (ValueError, TypeError, KeyError) as error:
            raise Invalid(str(error)) from None
        await catch_up(server, node)
        return b""

    return grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(_SERVICE, {"Inject": grpc_handlers.unary(inject)})]
    )


def _assignment(text: str) -> tuple[str, object]:
    """Parses FIELD=VALUE. The value is read as case-insensitive JSON if possible, and otherwise as text."""
    field, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=VALUE, as in remap_failed=true")
    try:
        return field.replace("-", "_"), json.loads(value.lower().replace("none", "null"))
    except ValueError:
        return field.replace("-", "_"), value


def _arguments_in(options: argparse.Namespace) -> list[object]:
    match options.fault:
        case "xid":
            return [options.device, options.code, options.mig, options.message]
        case "vitals" | "nic":
            return [options.device, dict(options.values)]
        case "kernel-log":
            return [options.line]
    return [options.device]


def main(arguments: list[str], default_target: str) -> None:
    parser = argparse.ArgumentParser(
        prog="device-fake-server inject", description="Breaks or mends a running fake's GPU or NIC."
    )
    parser.add_argument(
        "--bind-address", default=os.environ.get(TARGET_VARIABLE) or default_target, help="the fake's socket"
    )
    faults = parser.add_subparsers(dest="fault", required=True)
    for name, (_, help) in _FAULTS.items():
        fault = faults.add_parser(name, help=help)
        if name == "kernel-log":
            fault.add_argument("line")
            continue
        if name.endswith("nic"):
            fault.add_argument("device", metavar="nic", help="its device's name, such as mlx5_0")
        else:
            fault.add_argument("device", metavar="gpu", help="its index or UUID")
        if name in ("vitals", "nic"):
            example = "as state=Down" if name == "nic" else "as remap_failed=true"
            fault.add_argument("values", nargs="+", type=_assignment, metavar="FIELD=VALUE", help=example)
        if name == "xid":
            fault.add_argument("code", type=int)
            fault.add_argument("--mig", type=int, help="the index of the MIG device that it names")
            fault.add_argument("--message", default="", help="the end of its line in the kernel's log")
    options = parser.parse_args(arguments)
    request = [options.fault, *_arguments_in(options)]
    try:
        socket = control_socket(socket_path(options.bind_address))
        asyncio.run(call_once(socket, f"/{_SERVICE}/Inject", json.dumps(request).encode(), 30))
    except ValueError as error:
        sys.exit(f"device-fake-server: {error}")
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            sys.exit(
                f"device-fake-server: none is running at {options.bind_address}; start one, or set {TARGET_VARIABLE}"
            )
        sys.exit(f"device-fake-server: {error.details()}")
