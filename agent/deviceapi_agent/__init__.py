"""`device-agent`: carries a node's GPUs to its cluster, and the cluster's requests to the node."""
