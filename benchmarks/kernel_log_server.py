"""device-apiserver, on a stand-in for a full kernel log that costs as much to read as a real one."""

import math
import runpy
import sys
from collections.abc import Callable
from unittest import mock

from deviceapi_server.driver.syslog import read_all


def full_log(kib: int) -> Callable[[], bytes]:
    """The machine's log must not be filled. So each read makes the real call as often as covers that many bytes."""
    calls = math.ceil(kib * 1024 / len(read_all()))
    line = b"<6>[%5d.000000] cni0: port 7(veth0123abcd) entered forwarding state\n"
    log = bytearray().join(line % second for second in range(kib * 1024 // len(line)))

    def read() -> bytes:
        for _ in range(calls):
            read_all()
        return bytes(log)

    return read


def serve(kib: int) -> None:
    del sys.argv[0]
    with mock.patch.multiple("deviceapi_server.app.machine", read_all=full_log(kib), device_opens=lambda: False):
        runpy.run_path(sys.argv[0], run_name="__main__")
