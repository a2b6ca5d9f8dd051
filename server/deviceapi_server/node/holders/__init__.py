"""Asks the kubelet which containers hold each GPU."""
