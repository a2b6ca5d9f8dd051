"""`device-apiserver` as a child that stops when its standard input ends, so that it cannot outlive `device-check`."""

import os
import signal
import sys
import threading

from deviceapi_server.app.cli import main


def _stop_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    main()
