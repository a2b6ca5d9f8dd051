"""Written by device-codegen."""
