"""The `device-mps-daemon` command, a replacement for NVIDIA's mps-control-daemon."""

import sys
from pathlib import Path

from deviceapi_server.mps.shm import mount_shm
from deviceapi_server.mps.supervisor import Supervisor
from deviceapi_server.system.errors import SetupError
from deviceapi_server.tools.tool import Tool

DESCRIPTION = "Runs NVIDIA's MPS control daemon for each resource that the config file shares by MPS."


def main() -> None:
    tool = Tool("device-mps-daemon", DESCRIPTION, {})
    tool.parser.add_argument("verb", nargs="?", choices=["mount-shm"], help="only mount their shared memory")
    tool.parser.add_argument("--folder", type=Path, default="/mps", help="where the MPS root is mounted (default /mps)")
    sources = tool.sources()
    root = Path(str(sources.flags["folder"])).absolute()
    with tool.ending_on_errors():
        if sources.flags["verb"]:
            mount_shm(root / "shm")
        elif not root.is_dir():
            raise SetupError(f"there is no {root}; mount the host's MPS root there, such as /run/nvidia/mps")
        elif not Supervisor(tool, sources, root).run():
            sys.exit(1)
