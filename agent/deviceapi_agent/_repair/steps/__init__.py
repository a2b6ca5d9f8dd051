"""The state machine of a GPU's repair, with one file for each state. Begin at `machine`."""
