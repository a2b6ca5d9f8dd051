"""The classes of our own kinds, as the generator last wrote them."""

from deviceapi import v1alpha1
from deviceapi.objects import Object

BUILT_IN_KINDS: tuple[type[Object], ...] = tuple(
    cls for cls in vars(v1alpha1).values() if isinstance(cls, type) and issubclass(cls, Object)
)
