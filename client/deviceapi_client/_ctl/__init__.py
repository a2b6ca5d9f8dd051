"""`device-ctl`, with kubectl's habits."""
