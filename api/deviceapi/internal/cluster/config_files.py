"""Chooses a node's config among a ConfigMap's files, and switches a running server to it."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote

FALLBACKS = ("named", "single", "empty")
EMPTY_CONFIG = Path(os.devnull)


def choose_config(folder: Path, label: str, default: str, fallbacks: Sequence[str]) -> Path:
    """Returns the file that the label names, else the default one, else that of the first fallback that applies."""
    # The kubelet keeps a ConfigMap's versions under names that start with two dots.
    names = sorted(path.name for path in folder.iterdir() if not path.is_dir() and not path.name.startswith(".."))
    if not names:
        raise Invalid(f"{folder} holds no config; give the ConfigMap a key")
    if wanted := label or default:
        if wanted not in names:
            origin = "the node's label" if label else "the default"
            raise Invalid(f"{origin} names the config {quote(wanted)}, and there is only {', '.join(names)}")
        return folder / wanted
    for fallback in fallbacks:
        if fallback == "named" and "default" in names:
            return folder / "default"
        if fallback == "single" and len(names) == 1:
            return folder / names[0]
        if fallback == "empty":
            return EMPTY_CONFIG
    raise Invalid(f"no label, default or fallback chooses among {', '.join(names)}; label the node, or set a default")


def link(destination: Path, config: Path) -> None:
    """Points the symlink `destination` at the config atomically, so that a reader never finds the file missing."""
    new = destination.with_name(f".{destination.name}.new")
    new.unlink(missing_ok=True)
    new.symlink_to(config.absolute())
    new.replace(destination)


def signal_processes(name: str, number: int) -> int:
    """Sends the signal to each process of that name, and returns how many it has signalled."""
    count = 0
    for process in _processes_named(name):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            # SIGHUP would kill a server that is still starting, and such a server has yet to read its config anyway.
            if number != signal.SIGHUP or _blocks_or_catches(process, number):
                os.kill(int(process.name), number)
                count += 1
    return count


def _processes_named(name: str) -> Iterator[Path]:
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        except OSError:
            continue
        # A Python program's first word is its interpreter.
        program = words[1] if Path(words[0]).name.startswith("python") and words[1:] else words[0]
        # Folders are ignored, because NVIDIA's pods give the program's path in their image, which differs from ours.
        if Path(name).name == Path(program).name:
            yield process


def _blocks_or_catches(process: Path, number: int) -> bool:
    lines = (process / "status").read_bytes().splitlines()
    masks = [int(line.split()[1], 16) for line in lines if line.startswith((b"SigBlk:", b"SigCgt:"))]
    return any(mask >> (number - 1) & 1 for mask in masks)
