"""The device plugin, which offers the node's devices to the kubelet and answers its Allocate calls."""
