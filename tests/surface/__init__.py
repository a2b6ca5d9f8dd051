"""The public surface as lines of text: names with their signatures, flags, and the wire."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap

import click

from deviceapi.wire import device_v1alpha1
from deviceapi_client._ctl.cli import main as device_ctl
from deviceapi_fake._inject import _FAULTS
from deviceapi_server.config.settings import OPTIONS
from tests.support.commands import call

PACKAGES = (
    "deviceapi",
    "deviceapi_agent",
    "deviceapi_client",
    "deviceapi_codegen",
    "deviceapi_deploy",
    "deviceapi_fake",
    "deviceapi_server",
)

# Users get these from the SDK and never build them, so their constructors are not public.
_HANDED_OUT = re.compile(
    r"(Client|\.Informer|Lister|Registration|ReleasedGpu|Source|Subscription|Watch|Watcher|\.Pod|EventType)$"
)


def public_names():
    for package in map(importlib.import_module, PACKAGES):
        inner = [
            each.name
            for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
            if "._" not in each.name
        ]
        for module in (package, *map(importlib.import_module, inner)):
            for name in getattr(module, "__all__", ()):
                yield f"{module.__name__}.{name}", getattr(module, name)


def _our_bases(cls):
    return [base for base in reversed(cls.__mro__) if base.__module__.startswith("deviceapi")]


def public_members(cls):
    return {name: value for base in _our_bases(cls) for name, value in vars(base).items() if not name.startswith("_")}


def _instance_attributes(cls):
    constructors = filter(inspect.isfunction, (vars(base).get("__init__") for base in _our_bases(cls)))
    nodes = (node for each in constructors for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(each)))))
    stored = (
        ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return [found[1] for text in stored if (found := re.fullmatch(r"self\.([a-z]\w*)", text))]


def _signature_lines(name, function):
    """Without annotations, whose spelling differs between Python's versions.

    Each optional keyword has a line of its own, since a new one breaks nobody.
    """
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    optional = [each for each in parameters if each.kind is each.KEYWORD_ONLY and each.default is not each.empty]
    fixed = inspect.Signature([each for each in parameters if each not in optional])
    suffix = " async" if inspect.iscoroutinefunction(function) else ""
    for line in (f"{fixed}{suffix}", *(f"(..., {each})" for each in optional)):
        yield name + re.sub(r"<.*?>", "...", line)


def _lines_of(name, value):
    value = value.__func__ if isinstance(value, staticmethod) else value
    return _signature_lines(name, value) if inspect.isfunction(value) else [name]


def python_lines():
    for name, value in public_names():
        if ".runtime." in name:  # Only generated code uses these, and tests/test_releases.py runs that.
            continue
        if not inspect.isclass(value) or name.startswith("deviceapi.v1alpha1."):  # wire.txt has the messages' fields.
            yield from _lines_of(name, value)
        elif hasattr(value, "__dataclass_fields__"):
            yield from (f"{name}.{field}" for field in value.__dataclass_fields__)
            yield from (f"{name}.{member}" for member, item in vars(value).items() if isinstance(item, property))
        else:
            yield from _lines_of(name, None if _HANDED_OUT.search(name) else value.__init__)
            attributes = *_instance_attributes(value), *vars(value).get("__annotations__", ())
            yield from (f"{name}.{attribute}" for attribute in attributes if not attribute.startswith("_"))
            for member, item in public_members(value).items():
                yield from _lines_of(f"{name}.{member}", item)


def flags_in_help(*command):
    text = call(*command, "--help", COLUMNS="1000").stdout.replace("nvidia-smi --gpu-reset", "")
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z]\b(?!-)", text))


def flag_lines():
    for option in OPTIONS.values():
        for spelling in (
            *option.flags,
            *(f"${variable}" for variable in option.variables),
            *filter(None, [option.key]),
        ):
            yield f"device-apiserver {spelling} = {option.default}".rstrip(" =")
    ours = flags_in_help("device-apiserver")
    yield from (
        f"device-apiserver {flag}" for flag in ours - {flag for option in OPTIONS.values() for flag in option.flags}
    )
    yield from (f"device-fake-server {flag}" for flag in flags_in_help("device-fake-server") - ours)
    yield from (f"device-fake-server inject {fault}" for fault in _FAULTS)
    for command in (
        "device-fake-server inject",
        "device-fake-server inject xid",
        "device-check",
        "device-codegen",
        "device-deploy transform",
        "device-deploy render",
        "device-deploy apply",
        "device-deploy agent",
        "device-agent",
        "device-controller",
        "device-job",
        "device-labels",
        "device-mps-daemon",
        "device-ctl repair pause",
    ):
        yield from (f"{command} {flag}" for flag in flags_in_help(*command.split()))
    for name, command in {"": device_ctl, **device_ctl.commands}.items():
        flags = [flag for parameter in command.params if isinstance(parameter, click.Option) for flag in parameter.opts]
        yield from (" ".join(filter(None, ("device-ctl", name, flag))) for flag in ("", *flags))


def wire_lines():
    messages = [each.DESCRIPTOR for each in vars(device_v1alpha1).values() if hasattr(each, "DESCRIPTOR")]
    for message in messages:
        for field in message.fields:
            shape = "repeated " if isinstance(field.default_value, list) else "optional " * field.has_presence
            held = field.message_type.name if field.message_type else f"type-{field.type}"
            yield f"{message.full_name} {field.number}: {shape}{held} {field.name}"
    for file in {message.file for message in messages}:
        for method in (method for service in file.services_by_name.values() for method in service.methods):
            response = "stream " * method.server_streaming + method.output_type.name
            yield f"{method.full_name}({method.input_type.name}) {response}"


SURFACES = {"python.txt": python_lines, "flags.txt": flag_lines, "wire.txt": wire_lines}
