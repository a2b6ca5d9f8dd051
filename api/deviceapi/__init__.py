"""The Device API's objects, and the rules that clients and the server share.

Begin at `deviceapi.v1alpha1` for the types, then see `conditions`, `errors`, `selectors` and `manifests`. Nothing is
imported here, so that the server does not pay for the dataclasses that it never uses.
"""

__all__: list[str] = []
