"""What any of our long-running programs needs: tasks, back-off, sockets, probes and safe text."""
