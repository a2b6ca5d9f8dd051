"""The arguments and options that several commands share, and their shell completion."""

import asyncio

import click

from deviceapi.errors import ApiError
from deviceapi_client import Clientset


def complete_gpus(context: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    async def names() -> list[str]:
        async with Clientset(context.find_root().params["target"], timeout=1) as clientset:
            return [gpu.metadata.name for gpu in (await clientset.device_v1alpha1.gpus.list()).items]

    try:
        return [name for name in asyncio.run(names()) if name.startswith(incomplete)]
    except ApiError:
        return []


def complete_objects(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    given = context.params.get("words")
    if given and given[0] in ("gpu", "gpus"):
        return complete_gpus(context, parameter, incomplete)
    if given:
        return []
    return [kind for kind in ("gpus", "gpunodes", "nics", "auxiliarydevices", "events") if kind.startswith(incomplete)]


gpus_argument = click.argument("names", metavar="GPU...", nargs=-1, required=True, shell_complete=complete_gpus)
optional_gpus_argument = click.argument("names", metavar="GPU...", nargs=-1, shell_complete=complete_gpus)
objects_argument = click.argument(
    "words", metavar="KIND [NAME]...", nargs=-1, required=True, shell_complete=complete_objects
)
namespace_option = click.option(
    "-n", "--namespace", default="", help="For namespaced kinds. A list covers all by default."
)
selector_option = click.option("-l", "--selector", default="", help="A label selector, such as 'pool in (a,b)'.")
