"""The node's GPUs: what the driver says of them, and what follows for their health."""
