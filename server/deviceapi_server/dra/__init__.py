"""The DRA driver gpu.nvidia.com. All but `wiring` is imported only with --dra, and needs the `kubernetes` extra."""
