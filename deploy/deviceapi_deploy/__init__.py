"""From the GPU Operator's ClusterPolicy to a DaemonSet."""

__all__: list[str] = []
