"""The transport of `Clientset.for_cluster()`, which reaches every node's objects through their mirrors.

It needs the `kubernetes` extra.
"""
