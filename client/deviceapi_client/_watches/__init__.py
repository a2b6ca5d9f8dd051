"""Following a kind's changes. A watch ends at its first error, and a reflector recovers from errors."""
