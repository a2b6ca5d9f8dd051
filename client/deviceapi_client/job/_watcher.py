"""Calls back for each new problem, from a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Self

from deviceapi.errors import ApiError, Unavailable
from deviceapi_client.job._calls import Call
from deviceapi_client.job._devices import Device
from deviceapi_client.job._gpus import watch_gpus
from deviceapi_client.job._problems import Kind, Problem, problems_of

log = logging.getLogger("deviceapi_client")

# An idle server sends a bookmark every 5 s. One that is silent for this long is frozen or down, and not restarting.
AWAY_SECONDS = 15.0
_RETRY_SECONDS = 0.25


class Watcher:
    """The threads behind `on_unhealthy`. They run until `stop`, the end of its `with`, or the end of the process."""

    def __init__(
        self, devices: Mapping[Path, Sequence[Device]], kinds: Collection[Kind], callback: Callable[[Problem], object]
    ) -> None:
        self._watches = [_Watch(path, shown, kinds, callback) for path, shown in devices.items()]

    def stop(self) -> None:
        """No callback begins after this."""
        for watch in self._watches:
            watch.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Watch:
    """The thread that watches one socket."""

    def __init__(
        self, path: Path, devices: Sequence[Device], kinds: Collection[Kind], callback: Callable[[Problem], object]
    ) -> None:
        self._path = path
        self._devices = tuple(devices)
        self._kinds = kinds
        self._callback = callback
        self._reported: set[Hashable] = set()
        self._call: Call | None = None
        self._is_stopped = False  # It is not an Event, since a fork could copy an Event's lock while it is held.
        threading.Thread(target=self._run, name="on_unhealthy", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        if self._call:
            self._call.interrupt()

    def _run(self) -> None:
        away_since: float | None = None
        while not self._is_stopped:
            began = time.monotonic()
            try:
                with self._new_call() as call:
                    for gpus in watch_gpus(call):
                        away_since = None
                        self._report(problems_of(self._devices, gpus))
                        began = time.monotonic()
            except ApiError as error:
                if self._is_stopped:
                    return
                if away_since is None:
                    log.warning("The health of this pod's GPUs is unknown until the server is back: %s", error)
                    away_since = began if isinstance(error, TimeoutError) else time.monotonic()
                if time.monotonic() - away_since >= AWAY_SECONDS:
                    away = Problem(kind="unknown", reason="ServerAway", message=str(error), devices=self._devices)
                    self._report({"away": away}, unchanged=self._reported)
            time.sleep(_RETRY_SECONDS)

    def _new_call(self) -> Call:
        try:
            self._call = Call(self._path, AWAY_SECONDS)
        except OSError as error:  # A job may well run out of descriptors for a while.
            raise Unavailable(f"cannot open a socket: {error.strerror}") from None
        return self._call

    def _report(self, current: Mapping[Hashable, Problem], unchanged: Collection[Hashable] = ()) -> None:
        """Calls back for each current problem that is new. `unchanged` names others that must not be repeated."""
        earlier = self._reported
        self._reported = {*current, *unchanged}
        if self._is_stopped:
            raise Unavailable("the watcher was stopped")
        for key, problem in current.items():
            if key not in earlier and problem.kind in self._kinds and not self._is_stopped:
                try:
                    self._callback(problem)
                except SystemExit:
                    log.error("sys.exit() cannot end the job from on_unhealthy's thread; set a flag that the job reads")
                except Exception:
                    log.exception("The callback of on_unhealthy failed on %s", problem)
