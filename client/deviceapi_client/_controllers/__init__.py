"""Controllers, with their sources of keys, their work queue and their rate limiter."""
