"""Tests GPUs that no pod holds: when, with what, and what follows from the result."""
