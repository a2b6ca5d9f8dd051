"""The project's releases, and their files from git history."""

import shutil
import subprocess

import pytest

from tests.support.processes import ROOT

RELEASES = [
    "2147a29",  # 0.1.0
    "82cba80",  # 0.2.0
]


def unpack_release(commit, folder):
    """Returns its tree, below `folder`. Skips the test where the history is absent."""
    git = ["git", "-C", ROOT]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", commit], check=False).returncode:
        pytest.skip(f"needs the git history back to {commit}")
    (tree := folder / commit).mkdir(exist_ok=True)
    subprocess.run(["tar", "-xC", tree], input=subprocess.check_output([*git, "archive", commit]), check=True)
    return tree
