"""A release has one version number, wherever a user meets it."""

import re
import tomllib

import pytest
import yaml

from tests.support.processes import ROOT
from tests.support.releases import RELEASES

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_the_chart_and_its_default_image_have_the_packages_version():
    chart = yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())
    assert chart["version"] == VERSION
    assert chart["appVersion"] == VERSION


def test_the_image_is_labelled_with_the_packages_version():
    assert f"\nLABEL org.opencontainers.image.version={VERSION}\n" in (ROOT / "deploy/Dockerfile").read_text()


@pytest.mark.parametrize(
    "files",
    ["docs/**/*.md", "deploy/examples/*.yaml", "deploy/Dockerfile", "examples/*/Dockerfile", "examples/*/*.yaml"],
)
def test_every_image_tag_that_users_are_shown_is_the_packages_version(files):
    tag = re.compile(r"(?:node-device-api:|node-device-api, tag: |image\.tag=)(\d+\.\d+\.\d+)")
    assert {found for path in ROOT.glob(files) for found in tag.findall(path.read_text())} == {VERSION}


def test_the_changelog_opens_with_this_version_and_has_every_release():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert re.findall(r"^## (\S+)", changelog, re.MULTILINE)[0] == VERSION
    assert [commit for commit in RELEASES if commit not in changelog] == []
