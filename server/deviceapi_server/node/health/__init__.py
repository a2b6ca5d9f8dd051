"""The tables that say when a fault or a warning begins and ends.

`signals` has those for events and probes, of a GPU or of the node. `checks` has the one for a GPU's vitals.
"""
