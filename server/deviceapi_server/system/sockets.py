"""Listens on Unix sockets safely.

gRPC binds with the umask's mode, silently replaces a live socket, and on stopping unlinks its path even if another
server now owns it. So we let it bind inside a private folder, set the mode and group, and move the socket into place.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import grpc

from deviceapi.internal.runtime.addresses import MAX_PATH_BYTES
from deviceapi.internal.runtime.sockets import connect_error, grpc_target
from deviceapi.internal.runtime.tasks import uninterrupted
from deviceapi_server.system.errors import SetupError

Identity = tuple[int, int]

_STOP_GRACE = 0.3


def identity(path: Path) -> Identity | None:
    """Returns a value that distinguishes a file from a later one at the same path, or None if there is no file.

    It includes the modification time, because inode numbers are reused.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def is_served(path: Path) -> bool:
    return connect_error(path) is None


@contextlib.contextmanager
def claim(path: Path, flag: str) -> Iterator[None]:
    """Locks `path` for this server to listen on, or raises SetupError. `flag` is the option that the error names."""
    remedy = f"choose another path with {flag}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o755)
        if path.exists() and not path.is_socket():
            raise SetupError(f"{path} exists and is not a socket; move it away, or {remedy}")
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise SetupError(
            f"cannot create the socket {path}: {error.strerror}; "
            f"run as a user who may write to {path.parent}, or {remedy}"
        ) from None
    try:
        if not try_lock(lock) or is_served(path):
            raise SetupError(f"another server is already using {path}; stop it, or {remedy}")
        yield
    finally:
        os.close(lock)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.asynccontextmanager
async def listening(
    server: grpc.aio.Server, path: Path, mode: int, group: int | None = None
) -> AsyncIterator[Identity]:
    """Runs a gRPC server at `path` for the duration of the block, and yields the socket's identity."""
    bound = None
    try:
        try:
            with _private_address(path.parent) as private:
                server.add_insecure_port(grpc_target(private))
                await uninterrupted(server.start())
                if group is not None:
                    os.chown(private, -1, group)
                private.chmod(mode)
                bound = identity(private)
                private.replace(path)
        except (OSError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            need = f"may write to {path.parent}" + (f" and is in group {group}" if group is not None else "")
            raise SetupError(f"cannot listen on {path}: {cause}; run as a user who {need}") from None
        assert bound is not None
        yield bound
    finally:
        _remove_if_ours(path, bound)
        await uninterrupted(server.stop(_STOP_GRACE))


def _remove_if_ours(path: Path, bound: Identity | None) -> None:
    if bound is not None and identity(path) == bound:
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def _private_address(folder: Path) -> Iterator[Path]:
    """Yields a socket address in a new private folder, going through /proc/self/fd if the path is too long."""
    with contextlib.ExitStack() as stack:
        private = Path(tempfile.mkdtemp(prefix=".", dir=folder))
        stack.callback(shutil.rmtree, private, ignore_errors=True)
        address = private / "s"
        if len(os.fsencode(address)) > MAX_PATH_BYTES:
            descriptor = os.open(private, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            address = Path(f"/proc/self/fd/{descriptor}/{private.name}")
        yield address
