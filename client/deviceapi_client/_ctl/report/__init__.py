"""The report on what a node's or a fleet's GPUs have lost: its input, its figures, and its formats."""
