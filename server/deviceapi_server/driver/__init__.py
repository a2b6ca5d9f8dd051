"""Reads the machine through its drivers: NVML, sysfs, the kernel's log, and the files that containers need."""
