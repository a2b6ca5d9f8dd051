"""The node: its monitors feed one model, which the API's kinds and the kubelet's plugin both read."""
