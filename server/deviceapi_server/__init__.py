"""`device-apiserver`: the Device API and the kubelet's device plugin, in one process and fed from one model.

Start at `app/server.py`, which wires the parts together. `node` models what the `driver` reports and publishes it to
the `store`, `api` serves the store to clients, and `plugin` answers the kubelet from the same model.
"""

from deviceapi_server.api.binding import Binding, ObjectsClient

__all__ = ["Binding", "ObjectsClient"]
