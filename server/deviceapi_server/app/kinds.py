"""Loads the kinds that `--kind` names."""

import importlib
from collections.abc import Iterable
from typing import Any

from deviceapi.errors import Invalid
from deviceapi.internal.codec.kind_packages import loading_kinds
from deviceapi_server.api.binding import Binding
from deviceapi_server.generated.device_v1alpha1 import BINDINGS
from deviceapi_server.system.errors import SetupError


def load_bindings(modules: Iterable[str]) -> list[Binding[Any]]:
    """Imports the named modules, and returns their bindings.

    Each is a package that device-codegen wrote, or any module that defines `BINDINGS`.
    """
    bindings = [binding for name in modules for binding in _bindings_of(name)]
    resources = [binding.kind.resource for binding in (*BINDINGS, *bindings)]
    for resource in resources:
        if resources.count(resource) > 1:
            raise SetupError(f"--kind: {resource} would be served twice; name each kind once")
    return bindings


def _bindings_of(name: str) -> Iterable[Binding[Any]]:
    try:
        with loading_kinds(name):
            module = importlib.import_module(name)
            if not hasattr(module, "BINDINGS") and hasattr(module, "__path__"):
                module = importlib.import_module(f"{name}.server")
            bindings: Iterable[Binding[Any]] = module.BINDINGS
    except Invalid as error:
        raise SetupError(str(error)) from None
    return bindings
