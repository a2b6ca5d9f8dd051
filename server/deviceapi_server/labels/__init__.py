"""The labels of NVIDIA's GPU feature discovery: for the GpuNode, and as the program `device-labels`."""
