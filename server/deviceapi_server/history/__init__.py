"""What happened to the node's objects: telling it from their changes, and keeping it as events."""
