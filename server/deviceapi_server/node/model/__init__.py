"""What the server knows of the node. Begin at `inventory`, which owns it, and `view`, its snapshot."""
