from pathlib import Path

import yaml

from tests.support.commands import call

POLICY = Path(__file__).with_name("cluster-policy.yaml")


def sample_policy(**sections):
    """The sample, with each section's fields overridden."""
    policy = yaml.safe_load(POLICY.read_bytes())
    for name, fields in sections.items():
        policy["spec"][name] = policy["spec"].get(name, {}) | fields
    return policy


def device_deploy(*arguments, input=b""):
    done = call("device-deploy", *arguments, input=input)
    return done.returncode, done.stdout, done.stderr


def by_name(items):
    return {each["name"]: each for each in items}


def variables(container):
    return {each["name"]: each.get("value") for each in container.get("env", [])}
