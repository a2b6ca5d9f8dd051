"""Reads the settings from flags, environment variables and the config file of NVIDIA's device plugin."""
