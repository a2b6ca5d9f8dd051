"""Gives each container that has a GPU a socket of its own, which shows only that container's devices."""
