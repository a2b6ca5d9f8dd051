"""What `deviceapi_client.job` adds to a bare interpreter, on a node of 8 GPUs."""

import json
import statistics
import subprocess
import sys

from benchmarks.common import report
from deviceapi_fake import FakePod

RUNS = 21

# It imports nothing else first, so that every module which the SDK needs counts against it.
JOB = """
import os, time

def descendants(pid):
    tasks = f"/proc/{pid}/task"
    children = [child for task in os.listdir(tasks) for child in open(f"{tasks}/{task}/children").read().split()]
    return [pid, *(each for child in children for each in descendants(child))]

def measure():
    now, pids = time.perf_counter(), descendants(os.getpid())
    pages = sum(int(open(f"/proc/{pid}/statm").read().split()[1]) for pid in pids)
    threads = sum(len(os.listdir(f"/proc/{pid}/task")) for pid in pids)
    mib = pages * os.sysconf("SC_PAGESIZE") / 2**20
    return {"ms": now * 1000, "MiB": mib, "threads": threads, "processes": len(pids)}

bare, steps = measure(), {}
from deviceapi_client.job import this_pod
steps["import"] = measure()
pod = this_pod()
steps["this_pod"] = measure()
import queue
pod.on_unhealthy((heard := queue.SimpleQueue()).put)
heard.get()
steps["watching"] = measure()
import json
print(json.dumps({f"{step} {name}": each[name] - bare[name] for step, each in steps.items() for name in each}))
"""


def main() -> None:
    with FakePod() as pod:
        pod.inject_xid(48)
        runs = [json.loads(subprocess.check_output([sys.executable, "-c", JOB])) for _ in range(RUNS)]
    report({name: statistics.median(run[name] for run in runs) for name in runs[0]})


if __name__ == "__main__":
    main()
