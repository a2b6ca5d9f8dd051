"""Records the present surface."""

from pathlib import Path

from tests.surface import SURFACES

for name, lines in SURFACES.items():
    Path(__file__).with_name(name).write_text("".join(f"{line}\n" for line in sorted(set(lines()))))
