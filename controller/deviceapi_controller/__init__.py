"""`device-controller`, which marks what silent nodes have left in the cluster as Unknown."""
