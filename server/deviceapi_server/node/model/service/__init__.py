"""Keeps each GPU's service record: its outages, its totals, and whether it is a repeat offender."""
