"""Runs `nvidia-smi`, and parses its reports. It is the second opinion on what the server reads from NVML."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from deviceapi.internal.driver_roots import find_nvml, find_program
from deviceapi_check import _programs
from deviceapi_check._programs import ProgramFailed
from deviceapi_server.driver.nvml.driver import DISPLAY_ADAPTERS

_TERMINAL_STYLE = re.compile(r"\x1b?\[[0-9;]*m")


class SmiReport:
    """The output of `nvidia-smi -q -x`."""

    def __init__(self, xml: str) -> None:
        """Raises ElementTree.ParseError. A warning may stand before or after the XML."""
        document = re.search(r"<nvidia_smi_log>.*</nvidia_smi_log>", xml, re.DOTALL)
        self.root = ElementTree.fromstring(document[0] if document else "")
        self.gpus = {
            uuid: gpu
            for gpu in self.root.findall("gpu")
            if (uuid := text_at(gpu, "uuid")) and text_at(gpu, "product_name") not in DISPLAY_ADAPTERS
        }
        """By UUID."""


def text_at(element: Element, *paths: str) -> str | None:
    """The value at the first path that has one. Driver versions differ in their tags' names."""
    for path in paths:
        text = (element.findtext(path) or "").strip()
        # An error in place of a value stands in brackets, as in [GPU requires reset], or is one of these.
        if text and not re.match(r"N/A|\[|Unknown|Not Supported|Insufficient|GPU is lost|GPU req|Requested func", text):
            return text
    return None


def number_at(element: Element, *paths: str) -> float | None:
    """As `text_at`, without the unit."""
    for path in paths:
        if number := re.match(r"\d+(\.\d+)?", text_at(element, path) or ""):
            return float(number[0])
    return None


def flag_at(element: Element, *paths: str) -> bool | None:
    text = text_at(element, *paths)
    return None if text is None else text in ("Yes", "Enabled", "Active")


class Smi:
    """The `nvidia-smi` of the driver under test. Its methods raise ProgramFailed."""

    def __init__(self, program: str, variables: dict[str, str], scratch: Path, timeout: float) -> None:
        self._program = program
        self._variables = variables
        self._scratch = scratch
        self._timeout = timeout

    @classmethod
    def find(cls, driver_root: Path, scratch: Path, timeout: float) -> "Smi | None":
        program = find_program(driver_root, "nvidia-smi") or shutil.which("nvidia-smi")
        if program is None:
            return None
        # Under another root, the loader does not find the driver's NVML by itself.
        library = find_nvml(driver_root) if driver_root != Path("/") else None
        return cls(str(program), {"LD_PRELOAD": str(library)} if library else {}, scratch, timeout)

    async def report(self) -> SmiReport:
        # The exit code is ignored, since a corrupt InfoROM or a lost GPU sets it beside a whole report.
        finished = await self._run("-q", "-x")
        try:
            return SmiReport(finished.output)
        except ElementTree.ParseError:
            raise ProgramFailed(f"nvidia-smi -q -x gave no report, and {finished.describe()}") from None

    async def topology(self) -> dict[tuple[int, int], str]:
        """How each GPU reaches each other one, such as NV18 or SYS, by their indexes."""
        finished = await self._run("topo", "-m")
        rows = [line.split() for line in _TERMINAL_STYLE.sub("", finished.output).splitlines()]
        rows = [row for row in rows if row and re.fullmatch(r"GPU\d+", row[0])]
        if not rows:
            raise ProgramFailed(f"nvidia-smi topo -m gave no matrix, and {finished.describe()}")
        columns = [int(name[3:]) for name in rows[0] if re.fullmatch(r"GPU\d+", name)]
        return {(int(row[0][3:]), peer): cell for row in rows[1:] for peer, cell in zip(columns, row[1:], strict=False)}

    async def nvlinks_up(self) -> dict[str, int]:
        """How many NVLinks of each GPU are up, by UUID. A link that is up shows its speed."""
        finished = await self._run("nvlink", "-s")
        sections = re.findall(r"^GPU \d+: .*\(UUID: (\S+)\)\n((?:(?!GPU \d).*\n?)*)", finished.output, re.MULTILINE)
        return {uuid: len(re.findall(r"Link \d+: [\d.]+ GB/s", links)) for uuid, links in sections}

    async def _run(self, *arguments: str) -> _programs.Finished:
        try:
            return await _programs.run([self._program, *arguments], self._variables, self._scratch, self._timeout)
        except ProgramFailed as error:
            raise ProgramFailed(f"nvidia-smi {' '.join(arguments)} {error}") from None
