"""The machine's RDMA ports: InfiniBand, RoCE and EFA."""
