"""Reads the manifests that come with this package, some of which it shares with the chart."""

import json
from importlib.resources import files
from string import Template
from typing import Any

import yaml

from deviceapi.internal.codec.names import check_namespace

Manifest = dict[str, Any]


def read(file: str) -> list[Manifest]:
    return list(yaml.safe_load_all(files(__package__).joinpath(file).read_text()))


def filled_in(stem: str, name: str, namespace: str) -> list[Manifest]:
    """Returns the manifests of a file in fleet/, with values for ${NAME} and ${NAMESPACE}."""
    check_namespace(namespace, "--namespace")
    # An unquoted namespace of digits would be read as a number, so the values go in after the parsing.
    text = json.dumps(read(f"fleet/{stem}.yaml"))
    manifests: list[Manifest] = json.loads(Template(text).safe_substitute(NAME=name, NAMESPACE=namespace))
    return manifests
