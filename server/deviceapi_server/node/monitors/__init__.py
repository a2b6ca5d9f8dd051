"""The loops that read the machine, one for each source, and report what they find to the inventory."""
