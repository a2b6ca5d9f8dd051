"""Converts and validates objects: JSON, patches, YAML, descriptors, names and durations."""
