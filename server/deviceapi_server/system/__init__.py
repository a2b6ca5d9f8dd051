"""The server's generic building blocks: sockets, threads, timers and errors. Nothing here is specific to GPUs."""
