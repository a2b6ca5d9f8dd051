"""Computes the node labels of NVIDIA's GPU feature discovery, for the GpuNode and for `device-labels`."""
