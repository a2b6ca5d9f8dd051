"""Keeps the list of the kinds that nodes mirror."""

from collections.abc import Callable

from deviceapi.errors import Invalid
from deviceapi.internal.codec.built_in_kinds import BUILT_IN_KINDS
from deviceapi_client import Clientset, ObjectKey, TerminalError
from deviceapi_controller import _metrics

_BUILT_IN = tuple(cls for cls in BUILT_IN_KINDS if cls._kind.mirrored)


class MirroredKinds:
    """The reconciler that learns users' kinds from their definitions, whenever one of those changes."""

    def __init__(self, clientset: Clientset) -> None:
        self._clientset = clientset
        self.classes = _BUILT_IN
        self.on_change: Callable[[], None] = lambda: None
        _metrics.start_at_zero(["Node", *(cls._kind.name for cls in _BUILT_IN)])

    async def __call__(self, _: ObjectKey) -> None:
        try:
            of_users = await self._clientset.discover_kinds()
        except Invalid as error:  # The kinds that it knows already are still marked.
            raise TerminalError(str(error)) from None
        classes = (*_BUILT_IN, *(cls for cls in of_users if cls._kind.mirrored))
        if classes != self.classes:
            self.classes = classes
            _metrics.start_at_zero(cls._kind.name for cls in classes)
            self.on_change()
