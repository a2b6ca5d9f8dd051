"""The controllers that report the node to the cluster, and bring the cluster's requests to the node."""
