"""The caches that the agent's controllers read: of the node's server, and of the cluster."""
