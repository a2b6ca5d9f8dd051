"""Kubernetes' own kinds, such as Pods, as sources of reconcilers."""
