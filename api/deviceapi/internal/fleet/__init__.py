"""The formats in which the agent shows a node to its cluster, and in which clients read it there."""
