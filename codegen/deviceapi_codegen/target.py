"""What one run of the generator reads, and where it writes."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from deviceapi_codegen.errors import GeneratorError

DEFAULT_AGENT = "gpus/gpus-node-device-api"
"""The service account of the chart's release `gpus` in the namespace `gpus`, as the docs install it."""


@dataclass(frozen=True)
class Target:
    """A target lists the .proto files of one package, and the path of each output. An output of None is skipped."""

    protos: list[Path]
    include: list[Path]
    wire: Path
    types: Path | None = None
    client: Path | None = None
    server: Path | None = None
    descriptors: Path | None = None
    cluster: Path | None = None
    """The definitions and rights of the mirrored kinds. It is written only if there are any."""
    agent: str = DEFAULT_AGENT
    """The service account, as NAMESPACE/NAME, that those rights are for."""
    manifests: dict[Path, Path] = field(default_factory=dict)
    """This maps each manifest to write to its source YAML. See `manifests.py`."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9-]{1,63}/[a-z0-9.-]{1,253}", self.agent):
            raise GeneratorError(f"the agent {self.agent!r} must be a service account, as NAMESPACE/NAME")

    @classmethod
    def in_one_package(cls, protos: list[Path], include: list[Path], package: Path, agent: str) -> Self:
        return cls(
            protos,
            include,
            wire=package / "wire.py",
            types=package,
            client=package / "client.py",
            server=package / "server.py",
            descriptors=package / f"{package.name}.kinds.json",
            cluster=package / f"{package.name}.cluster.yaml",
            agent=agent,
        )

    def module_name(self, path: Path) -> str:
        """Returns the dotted name that imports `path`, by walking up through the packages that hold it."""
        path = path.resolve()
        parts = [path.stem]
        for folder in path.parents:
            if not (folder / "__init__.py").exists() and not (self.types and folder == self.types.resolve()):
                break
            parts.insert(0, folder.name)
        if not all(part.isidentifier() for part in parts):
            raise GeneratorError(f"{path}: Python cannot import {'.'.join(parts)!r}; choose another output folder")
        return ".".join(parts)


def read_targets(pyproject: Path) -> list[Target]:
    try:
        tables = tomllib.loads(pyproject.read_text("utf-8-sig"))["tool"]["device-codegen"]["targets"]
    except (FileNotFoundError, KeyError):
        raise GeneratorError(f"name a .proto file, or list [[tool.device-codegen.targets]] in {pyproject}") from None
    except ValueError as error:
        raise GeneratorError(f"{pyproject}: {error}") from None

    targets = []
    for table in tables:
        try:
            protos = list(map(Path, table.pop("protos", [])))
            include = list(map(Path, table.pop("include", [])))
            manifests = {Path(made): Path(source) for made, source in table.pop("manifests", {}).items()}
            agent = table.pop("agent", DEFAULT_AGENT)
            outputs = {key: Path(value) for key, value in table.items()}
            if list(outputs) == ["out"]:
                targets.append(Target.in_one_package(protos, include, outputs["out"], agent))
            else:
                targets.append(Target(protos, include, **outputs, agent=agent, manifests=manifests))
        except (TypeError, AttributeError):
            raise GeneratorError(
                f"{pyproject}: a target has the lists protos and include, and either out, "
                "or wire with any of types, client, server, descriptors and cluster"
            ) from None
    return targets
