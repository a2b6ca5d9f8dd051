import json

import pytest
import yaml

from tests.support.commands import call_ctl

TYPED = "Lüfter\u00a0風扇\u3000می\u200cشود 👩\u200d🔧"
FORGING = "é \x1b[2J \x7f \x85 \x9b \u2028 \u202e"


async def shown_after_a_cordon(server, reason, *commands):
    await call_ctl("--target", server.target, "cordon", "0", "--reason", reason)
    return [(await call_ctl("--target", server.target, *command.split())).stdout for command in commands]


@pytest.mark.device_server(gpus=1)
async def test_text_prints_as_it_was_typed(device_server):
    commands = "get gpus", "get gpus -o json", "get gpus -o yaml", "describe gpu 0", "events", "events -o json"
    for output in await shown_after_a_cordon(device_server, TYPED, *commands):
        assert TYPED in output


@pytest.mark.device_server(gpus=1)
async def test_json_and_yaml_escape_what_could_forge_a_screen_and_lose_none_of_it(device_server):
    outputs = await shown_after_a_cordon(device_server, FORGING, "get gpu 0 -o json", "get gpu 0 -o yaml")
    for output, load in zip(outputs, (json.loads, yaml.safe_load), strict=True):
        assert output.replace("\n", "").isprintable()
        assert FORGING in [condition.get("message") for condition in load(output)["status"]["conditions"]]
