"""Helpers for our long-running programs: tasks, back-off, sockets, probes, logging and safe text."""
