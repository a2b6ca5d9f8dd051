"""The `device-codegen` command."""

import argparse
import importlib.util
import sys
from pathlib import Path

from deviceapi_codegen.errors import GeneratorError
from deviceapi_codegen.target import DEFAULT_AGENT, Target, read_targets


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="device-codegen",
        description="Generates the service, types, client, informer, lister, server binding and descriptor file of "
        "every message marked // +genclient. With no PROTO, runs the "
        "[[tool.device-codegen.targets]] of ./pyproject.toml.",
    )
    parser.add_argument("protos", nargs="*", type=Path, metavar="PROTO", help="the files of one proto package")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the Python package to write")
    parser.add_argument(
        "-I", "--include", type=Path, action="append", default=[], metavar="DIR", help="a root for proto imports"
    )
    parser.add_argument(
        "--agent",
        metavar="NAMESPACE/NAME",
        help=f"device-agent's service account, which gets the rights to mirrored kinds (default: {DEFAULT_AGENT})",
    )
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a generated file is stale")
    return parser


def _run(targets: list[Target], *, check: bool) -> None:
    if not all(map(importlib.util.find_spec, ("grpc_tools", "jinja2"))):
        raise GeneratorError("this command needs the codegen extra: pip install 'node-device-api[codegen]'")
    from deviceapi_codegen.generate import generate, is_generated

    outputs = {path: text for target in targets for path, text in generate(target).items()}
    for path in outputs:
        if path.exists() and path.stat().st_size and not is_generated(path):
            raise GeneratorError(f"{path} was not written by device-codegen and would be lost; move it away")
    stale = [path for path, text in outputs.items() if not path.exists() or path.read_text("utf-8") != text]
    if check and stale:
        raise GeneratorError(f"stale: {', '.join(map(str, stale))}; run it again without --check")
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(outputs[path], "utf-8")
        print(f"wrote {path}")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if bool(options.protos) != bool(options.out):
        parser.error("PROTO and --out go together")
    if options.agent and not options.protos:
        parser.error("--agent goes with PROTO; in pyproject.toml, give the target the key agent")
    try:
        if options.protos:
            targets = [
                Target.in_one_package(options.protos, options.include, options.out, options.agent or DEFAULT_AGENT)
            ]
        else:
            targets = read_targets(Path("pyproject.toml"))
        _run(targets, check=options.check)
    except (GeneratorError, OSError) as error:
        sys.exit(f"device-codegen: {error}")
