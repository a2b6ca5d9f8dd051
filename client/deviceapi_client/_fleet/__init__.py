"""The transport of `Clientset.for_cluster()`: every node's objects. It needs the `kubernetes` extra."""
