"""Runs protoc, only to get its descriptors.

None of protoc's own Python output is used. That output refuses a protobuf runtime older than the compiler, and changes
with every release; descriptors do neither.
"""

import importlib.resources
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet, SourceCodeInfo

from deviceapi_codegen.errors import GeneratorError

# This locates a declaration in its file, as a SourceCodeInfo path does: field numbers and indexes into the descriptor.
Place = tuple[int, ...]


@dataclass
class SourceFile:
    """This is one compiled .proto file. It finds the line and the comment of each declaration."""

    descriptor: FileDescriptorProto
    path: Path

    @cached_property
    def locations(self) -> dict[Place, SourceCodeInfo.Location]:
        return {tuple(location.path): location for location in self.descriptor.source_code_info.location}

    def line(self, place: Place) -> int:
        return self.locations[place].span[0] + 1 if place in self.locations else 1

    def comment(self, place: Place) -> list[str]:
        """Returns the lines of the comment above a declaration, without its markers."""
        text = self.locations[place].leading_comments if place in self.locations else ""
        lines = [line.strip() for line in text.splitlines()]
        return "\n".join(line for line in lines if not line.startswith("+")).strip().splitlines()

    def error(self, place: Place, problem: str) -> GeneratorError:
        return GeneratorError(f"{self.path}:{self.line(place)}: {problem}")

    def serialized(self) -> bytes:
        bare = FileDescriptorProto.FromString(self.descriptor.SerializeToString())
        bare.ClearField("source_code_info")
        return bare.SerializeToString(deterministic=True)


@dataclass(frozen=True)
class Compilation:
    """This is the result of one protoc run: the files to generate from, and those that they import."""

    own: list[SourceFile]
    imported: list[SourceFile]


def compile_protos(protos: Sequence[Path], include: Sequence[Path], generated: Mapping[str, str]) -> Compilation:
    """Compiles `protos`, and the `generated` texts that are not on disk yet. Each file comes after its imports."""
    roots = [*include, *(proto.parent for proto in protos)]
    paths = {_import_name(proto, roots): proto for proto in protos}
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in generated.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_text(text, "utf-8")
        search = [scratch, *roots, importlib.resources.files("deviceapi") / "proto"]
        output = Path(scratch, "descriptors")
        command = [sys.executable, "-m", "grpc_tools.protoc", *(f"--proto_path={root}" for root in search)]
        command += ["--include_imports", "--include_source_info", f"--descriptor_set_out={output}"]
        # Name the generated files by full path, or protoc would find the last run's copies in the working folder.
        command += [*paths, *(str(Path(scratch, name)) for name in generated)]
        protoc = subprocess.run(command, capture_output=True, text=True, check=False)
        if protoc.returncode:
            raise GeneratorError(protoc.stderr.strip())
        descriptors = FileDescriptorSet.FromString(output.read_bytes()).file

    compilation = Compilation(own=[], imported=[])
    for descriptor in descriptors:
        is_own = descriptor.name in paths or descriptor.name in generated
        file = SourceFile(descriptor, paths.get(descriptor.name, Path(descriptor.name)))
        (compilation.own if is_own else compilation.imported).append(file)
    return compilation


def _import_name(proto: Path, roots: Sequence[Path]) -> str:
    if not proto.is_file():
        raise GeneratorError(f"{proto}: no such file")
    if b"\0" in proto.read_bytes():  # protoc would complain of each character.
        raise GeneratorError(f"{proto}: this is not UTF-8 text; save it as UTF-8")
    root = next(root.absolute() for root in roots if proto.absolute().is_relative_to(root.absolute()))
    return proto.absolute().relative_to(root).as_posix()
