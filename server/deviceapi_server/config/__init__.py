"""Settings, from flags, variables and the config file of NVIDIA's device plugin."""
