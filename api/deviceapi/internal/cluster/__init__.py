"""Talks to a Kubernetes API server: the login, requests, watches, Leases and evictions."""
