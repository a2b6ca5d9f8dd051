"""The guides for operators print what they show, and know every alert."""

import os
import re

import pytest
import yaml

from tests.support.processes import BIN, ROOT, run

pytestmark = pytest.mark.slow

RUN_A_FLEET = (ROOT / "docs/guides/run-a-fleet.md").read_text()
ANSWER_A_PAGE = (ROOT / "docs/guides/answer-a-page.md").read_text()


def to_a_tenth_of_a_percent(line):
    """The outage goes on in real time, which moves the availability's last digit every 36 s."""
    return re.sub(r"(\.\d)\d+%", r"\1%", line)


def test_the_practice_cluster_prints_what_the_guide_shows(tmp_path):
    (script,) = re.findall(r"^```python practice.py\n(.*?)^```", RUN_A_FLEET, re.MULTILINE | re.DOTALL)
    (tmp_path / "practice.py").write_text(script)
    lines = "".join(re.findall(r"^```console\n(.*?)^```", RUN_A_FLEET, re.MULTILINE | re.DOTALL)).splitlines()
    commands = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    shown = [line for line in lines if not line.startswith(("$ ", "..."))]

    done = run("python", "practice.py", input="\n".join(commands), cwd=tmp_path, PATH=f"{BIN}:{os.defpath}")

    assert done.stderr == ""
    printed = set(map(to_a_tenth_of_a_percent, done.stdout.splitlines()))
    assert [line for line in shown if to_a_tenth_of_a_percent(line) not in printed] == []


def test_every_alert_leads_to_a_section_with_its_severity():
    (group,) = yaml.safe_load((ROOT / "deploy/chart/alerts.yaml").read_text())["groups"]
    rows = re.findall(r"^\| (`.*`) \| (warning|critical) \| \[.*]\(#.*\) \|$", ANSWER_A_PAGE, re.MULTILINE)
    documented = {alert: severity for alerts, severity in rows for alert in re.findall(r"`(\w+)`", alerts)}

    assert documented == {rule["alert"]: rule["labels"]["severity"] for rule in group["rules"]}
