"""Generated protobuf messages, as they travel. Users hold the dataclasses of `deviceapi.v1alpha1` instead."""
