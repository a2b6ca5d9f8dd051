"""The kubelet's device plugin."""
