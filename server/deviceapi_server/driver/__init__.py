"""Access to NVIDIA's driver: NVML, the kernel's view of the GPUs, and the driver files that containers need."""
