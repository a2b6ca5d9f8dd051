"""`device-codegen`: from a marked `.proto` file to its service, types, client, informer, lister and server binding.

`compiler` runs protoc, `kinds` and `messages` read what it found, and `generate` fills the templates.
"""

__all__: list[str] = []
