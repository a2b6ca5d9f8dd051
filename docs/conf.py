"""Sphinx's settings. The source folder is the repository's root, so that the README and the changelog are pages too."""

import re
from importlib import metadata
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.ext.napoleon.docstring import GoogleDocstring

import deviceapi_deploy
import deviceapi_fake

project = "node-device-api"
release = metadata.version(project)
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc"]

myst_heading_anchors = 4  # The same anchors as GitHub's.
smartquotes = False  # They would turn a flag's two hyphens into a dash.
highlight_language = "text"
suppress_warnings = ["misc.highlighting_failure"]  # Samples may have placeholders, such as "...".

default_role = "py:obj"  # A `name` in a docstring becomes a link if the name is documented.
add_module_names = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch"]
autoclass_content = "both"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["tables.css"]
html_copy_source = False
html_show_copyright = False


def unlink_folders(app: Sphinx, page: str, source: list[str]) -> None:
    """Leaves only the text of each link to a folder, which GitHub can show and a site cannot."""
    here = Path(app.srcdir, page).parent
    source[0] = re.sub(
        r"\[([^][]+)\]\(([\w./-]+)\)", lambda link: link[1] if (here / link[2]).is_dir() else link[0], source[0]
    )


def shorten(signature: str) -> str:
    """Leaves out the types' modules, most of which are private, and the defaults that have no readable form."""
    signature = re.sub(r"~?\b([a-z_]\w*\.)+(?=[A-Za-z])", "", signature)
    signature = re.sub(r"<class '(\w+)'>", r"\1", signature)
    return re.sub(r"<[^<>]*>", "...", signature)


def shorten_types(app: Sphinx, what: str, name: str, obj: object, options: object, *texts: str) -> object:
    return tuple(text and shorten(text) for text in texts)


def format_arguments(app: Sphinx, what: str, name: str, obj: object, options: object, lines: list[str]) -> None:
    """Formats an `Args:` section. The napoleon extension would also take an attribute's first colon to end a type."""
    if "Args:" in lines:
        lines[:] = GoogleDocstring(lines).lines()


def setup(app: Sphinx) -> None:
    # These packages import their names on first use, and autodoc lists only the names that a module already has.
    for module in (deviceapi_deploy, deviceapi_fake):
        vars(module).update({name: getattr(module, name) for name in module.__all__})
    app.connect("source-read", unlink_folders)
    app.connect("autodoc-process-docstring", format_arguments)
    app.connect("autodoc-process-signature", shorten_types)
