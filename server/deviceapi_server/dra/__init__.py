"""The DRA driver gpu.nvidia.com.

Every module except `wiring` needs the `kubernetes` extra, and is imported only with --dra.
"""
