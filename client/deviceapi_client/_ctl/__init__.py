"""`device-ctl`, a command line for the Device API that follows kubectl's conventions."""
