"""`device-apiserver`: the Device API and the kubelet's device plugin, in one process and fed from one store.

`server.py` puts the parts together: `hardware` fills the `store`, `api` serves it, and `plugin` answers the kubelet.
"""

from deviceapi_server.api.binding import Binding

__all__ = ["Binding"]
