"""CDI container edits: the variables, device nodes, mounts and hooks that the runtime adds to a container."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")
SOCKET = ("nosuid", "nodev", "rbind", "rprivate", "noexec")


class DeviceNode(NamedTuple):
    path: str
    host_path: str
    mode: int = 0o666
    gid: int = 0


class Mount(NamedTuple):
    path: str
    host_path: str
    options: tuple[str, ...] = READ_ONLY


class Hook(NamedTuple):
    """One call of NVIDIA's hook program, which runs when the container is created."""

    name: str
    arguments: tuple[str, ...] = ()


@dataclass
class Edits:
    """A set of container edits. Adding two sets keeps their order, and drops duplicates."""

    env: list[str] = field(default_factory=list)
    nodes: list[DeviceNode] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    hooks: list[Hook] = field(default_factory=list)

    def __add__(self, other: "Edits") -> "Edits":
        return Edits(
            env=list(dict.fromkeys(self.env + other.env)),
            nodes=list(dict.fromkeys(self.nodes + other.nodes)),
            mounts=list(dict.fromkeys(self.mounts + other.mounts)),
            hooks=list(dict.fromkeys(self.hooks + other.hooks)),
        )

    def to_json(self, hook_path: str, disabled_hooks: tuple[str, ...]) -> dict[str, Any]:
        program = hook_path.rpartition("/")[2]
        command = [program, "hook"] if program == "nvidia-ctk" else [program]
        parts = {
            "env": self.env,
            # Major and minor numbers are left for the runtime to look up, so that the spec survives a module reload.
            "deviceNodes": [
                {"path": node.path, "hostPath": node.host_path, "fileMode": node.mode, "permissions": "rwm"}
                | ({"gid": node.gid} if node.gid else {})
                for node in self.nodes
            ],
            "hooks": [
                {
                    "hookName": "createContainer",
                    "path": hook_path,
                    "args": [*command, hook.name, *hook.arguments],
                    "env": ["NVIDIA_CTK_DEBUG=false"],
                }
                for hook in self.hooks
                if not {hook.name, "all"}.intersection(disabled_hooks)
            ],
            "mounts": [
                {"hostPath": mount.host_path, "containerPath": mount.path, "options": mount.options}
                for mount in self.mounts
            ],
        }
        return {name: items for name, items in parts.items() if items}


def repeated_hook(name: str, flag: str, values: list[str]) -> list[Hook]:
    """Returns one hook that repeats `flag` for each value, or no hook if there are no values."""
    return [Hook(name, tuple(word for value in dict.fromkeys(values) for word in (flag, value)))] if values else []


def symlinks_hook(links: list[str]) -> list[Hook]:
    """Returns the hook that creates these symlinks, each written as `target::path`."""
    return repeated_hook("create-symlinks", "--link", links)
