"""Finds the driver files that a container needs, and writes the CDI specs that list them for the runtime."""
