"""`device-check`, which tries the real server on this machine's GPUs. `_run` has the order of its checks."""
