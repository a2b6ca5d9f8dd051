"""The fleet's limits on repair: how many nodes at once, and how many repairs and failures an hour."""
