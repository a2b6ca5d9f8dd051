"""Checks that this cgroup has room for a run. Without it, the kernel would kill the container's other processes too."""

import contextlib
from pathlib import Path

NEEDED_MIB = 1024


def why_too_little_memory(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> str:
    """Returns an empty text if there is room, or if cgroup v2 sets no limit."""
    with contextlib.suppress(OSError):
        own = cgroups / (proc / "self/cgroup").read_text().rpartition("::/")[2].strip()
        limit = (own / "memory.max").read_text().strip()
        usage = dict(line.split() for line in (own / "memory.stat").read_text().splitlines())
        free_mib = (int(limit) - int(usage["anon"])) // 2**20 if limit != "max" else NEEDED_MIB
        if free_mib < NEEDED_MIB:
            return (
                f"this container's memory limit leaves {free_mib} MiB, and the checks may take {NEEDED_MIB} MiB; "
                "raise the limit, or run device-check on the host"
            )
    return ""
