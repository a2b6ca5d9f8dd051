"""The server's top level: its command line, the wiring of its parts, and its probes, metrics and log."""
