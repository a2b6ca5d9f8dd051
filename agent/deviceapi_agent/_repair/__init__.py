"""The agent's repair job. `repairer` runs a pass over the node, in which `steps` moves each GPU on."""
