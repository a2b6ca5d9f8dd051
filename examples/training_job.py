"""Stands in for a training script. When one of its GPUs fails, it saves a checkpoint and exits, to be run elsewhere."""

import argparse
import json
import queue
import sys
import time
from pathlib import Path

from deviceapi_client.job import HARDWARE_EXIT_CODE, Problem, this_pod


def take_a_step() -> None:
    time.sleep(0.01)


def train(checkpoint: Path, steps: int) -> int:
    pod = this_pod()
    pod.require_healthy()
    print(f"training on {', '.join(device.uuid for device in pod.devices)}; GDS: {pod.gds}", flush=True)
    done = json.loads(checkpoint.read_text())["step"] if checkpoint.exists() else 0

    # The callback runs on another thread, so it only queues the problem. The loop stops and saves between two steps.
    problems: queue.SimpleQueue[Problem] = queue.SimpleQueue()
    with pod.on_unhealthy(problems.put):
        while done < steps and problems.empty():
            take_a_step()
            done += 1
    checkpoint.write_text(json.dumps({"step": done}))
    if done < steps:
        print(f"saved step {done}, and stopped: {problems.get()}")
    return HARDWARE_EXIT_CODE if done < steps else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    sys.exit(train(options.checkpoint, options.steps))
