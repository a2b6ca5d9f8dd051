"""The Device API: one generic service for every kind."""
