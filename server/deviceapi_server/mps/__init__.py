"""`device-mps-daemon`, which runs NVIDIA's MPS control daemon for each shared resource."""
