"""Pauses the monitors that have a GPU open, such as dcgm-exporter, since the driver refuses a reset while they do."""
