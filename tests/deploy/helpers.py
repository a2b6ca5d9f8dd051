import subprocess
import sys
from pathlib import Path

import yaml

POLICY = Path(__file__).with_name("cluster-policy.yaml")


def sample_policy(**sections):
    """The sample, with each section's fields overridden."""
    policy = yaml.safe_load(POLICY.read_bytes())
    for name, fields in sections.items():
        policy["spec"][name] = policy["spec"].get(name, {}) | fields
    return policy


def device_deploy(*arguments, input=b""):
    command = [Path(sys.executable).with_name("device-deploy"), *arguments]
    done = subprocess.run(command, input=input, capture_output=True, timeout=60)
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def by_name(items):
    return {each["name"]: each for each in items}


def variables(container):
    return {each["name"]: each.get("value") for each in container.get("env", [])}
