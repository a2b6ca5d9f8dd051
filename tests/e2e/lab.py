"""Drives a node-lab: a real kubelet, containerd and control plane in namespaces of their own."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlencode

from deviceapi.internal.vocabulary import HEALTH_LABEL, UNHEALTHY_TAINT
from tests.e2e.configs import CONFIG_LABEL

ROOT = Path(__file__).parents[2]
NODE_LAB = Path(__file__).with_name("node-lab")
NODE = "lab-node"
BUSYBOX = "localhost/busybox:lab"
VERSION = version("node-device-api")
IMAGE = f"docker.io/library/node-device-api:{VERSION}"  # What the runtime makes of the chart's and the examples' name.
CHART = ROOT / "deploy/chart"
GPU = "nvidia.com/gpu"
GPUS_READY = "device.nvidia.com/GpusReady"
KUBELET_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
REBOOT_SENTINEL = Path("/var/run/reboot-required")
API_TARGET = "unix:///var/run/nvidia-device-api/device-api.sock"


def eventually(read, wanted=True, seconds=60):
    """Waits until `read()` gives `wanted`. A command that fails meanwhile is tried again."""
    deadline = time.monotonic() + seconds
    pause = 0.2
    while True:
        try:
            seen = read()
        except CommandFailed as error:
            seen = error
        if seen == wanted:
            return
        assert time.monotonic() < deadline, f"wanted {wanted!r}, and last saw {seen!r}"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.8)  # A read may start a program, which takes the cores from what it waits for.


def _is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class CommandFailed(AssertionError):
    pass


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self._environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "NODE_NAME": NODE,
            "NVIDIA_DEVICE_API_TARGET": API_TARGET,
            "PYTHONUNBUFFERED": "1",
        }

    def control(self, verb):
        subprocess.run([NODE_LAB, verb, self.folder], check=True, timeout=180)

    def attempt(self, *command, input=""):
        return subprocess.run(
            self._inside(command), input=input, env=self._environment, capture_output=True, text=True, timeout=120
        )

    def run(self, *command, input=""):
        done = self.attempt(*command, input=input)
        if done.returncode:
            raise CommandFailed(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    @contextlib.contextmanager
    def background(self, *command):
        """Runs a command in the lab for the length of the block, and gives the file that holds its output."""
        log = self.folder / "log" / f"{Path(command[0]).name}-{uuid.uuid4().hex[:6]}.log"
        pid_file = log.with_suffix(".pid")
        # nsenter passes no signal on, so the command is ended by the number that it has inside.
        noting_pid = self._inside(["sh", "-c", 'echo $$ >"$0" && exec "$@"', pid_file, *command])
        with (
            log.open("w") as output,
            subprocess.Popen(
                noting_pid, env=self._environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            ) as process,
        ):
            try:
                eventually(lambda: pid_file.exists() and pid_file.read_text().endswith("\n"))
                yield log
                assert process.poll() is None, f"{command} ended early"
            finally:
                if process.poll() is None:
                    self.run("kill", pid_file.read_text().strip())
                print(f"--- {command}\n{log.read_text()}")

    @contextlib.contextmanager
    def api_server_paused(self):
        pid = self.run("cat", "/run/kube-apiserver.pid").strip()
        self.run("kill", "-STOP", pid)
        try:
            yield
        finally:
            self.run("kill", "-CONT", pid)

    @contextlib.contextmanager
    def default_status_period(self):
        """Has the kubelet update the Node every ten seconds, as others do. The lab's does it every second."""
        config = self.folder / "kubelet.yaml"
        quick = config.read_text()
        config.write_text(quick.replace("nodeStatusUpdateFrequency: 1s\n", ""))
        try:
            self.control("restart-kubelet")
            yield
        finally:
            config.write_text(quick)
            self.control("restart-kubelet")

    def _inside(self, command):
        return [NODE_LAB, "exec", self.folder, "--", *command]

    def clear(self):
        """Removes the last test's pods, faults, labels and taint, and waits until the kubelet has missed its plugin."""
        self.run("kubectl", "delete", "daemonsets,deployments,pods,events", "--all", "--all-namespaces")
        eventually(lambda: self._read("pods")["items"], [])
        self.label_node(f"{CONFIG_LABEL}-", f"{HEALTH_LABEL}-")
        if self.taint():
            self.run("kubectl", "taint", "node", NODE, f"{UNHEALTHY_TAINT}-")
        self.run("rm", "-rf", "/var/lib/nvidia-device-api", "/var/lib/kubelet/device-plugins/device-api-state")
        eventually(lambda: self.offered()[0], 0)

    def ready_pod(self, selector, namespace):
        """Waits for a DaemonSet's one pod to be ready, and names it."""
        names = []

        def count():
            pods = self.pods(namespace, selector)
            names[:] = [pod["metadata"]["name"] for pod in pods if _is_ready(pod)]
            return len(names)

        eventually(count, 1)
        return names[0]

    def daemon_pods(self, namespace="gpus"):
        """The pods of a namespace, without those of device-controller."""
        return self.pods(namespace, "app.kubernetes.io/name!=device-controller")

    def run_beside_the_server(self, *command):
        """Runs a command in the server's container of the chart's pod."""
        pod = self.ready_pod("app.kubernetes.io/name=node-device-api", "gpus")
        return self.run("kubectl", "exec", "-n", "gpus", pod, "-c", "nvidia-device-plugin", "--", *command)

    def is_refused_to_the_hook(self, patch, *flags):
        """Whether the policy on the uninstall hook refuses this patch of the Node."""
        # kubectl reads the status before it patches that, which the hook itself need not.
        rule = {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["get"]}
        common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "status-readers"}}
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "status-readers"},
            "subjects": [{"kind": "Group", "name": "status-readers"}],
        }
        self.apply(common | {"kind": "ClusterRole", "rules": [rule]}, common | {"kind": "ClusterRoleBinding"} | binding)
        account = "--as=system:serviceaccount:gpus:gpus-node-device-api-uninstall", "--as-group=status-readers"
        done = self.attempt(
            "kubectl", *account, "patch", "node", NODE, "--dry-run=server", *flags, "-p", json.dumps(patch)
        )
        return "the uninstall hook may only" in done.stderr

    def repair_status(self):
        """What `repair status` prints, with single spaces."""
        return " ".join(self.attempt("device-ctl", "--cluster", "repair", "status").stdout.split())

    def wants_a_reboot(self):
        return self.run("find", f"{REBOOT_SENTINEL.parent}/", "-maxdepth", "1", "-name", REBOOT_SENTINEL.name) != ""

    def ensure_namespace(self, name):
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})

    def get(self, *what):
        return json.loads(self.run("kubectl", "get", "-o", "json", *what))

    def node(self):
        return self._read(f"nodes/{NODE}")

    def pod(self, name, namespace="default"):
        return self._read(f"namespaces/{namespace}/pods/{name}")

    def pods(self, namespace="default", selector=""):
        return self._read(f"namespaces/{namespace}/pods?{urlencode({'labelSelector': selector})}")["items"]

    def _read(self, path):
        """Nodes and pods are polled all the time, and starting kubectl costs a tenth of a second of CPU."""
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.folder / "api.sock"))
            connection.request("GET", f"/api/v1/{path}")
            answer = connection.getresponse()
            if answer.status != 200:
                raise CommandFailed(f"GET {path} ended with {answer.status}:\n{answer.read().decode()}")
            return json.load(answer)

    def apply(self, *objects, namespace="default"):
        self.run("kubectl", "apply", "-n", namespace, "-f", "-", input="\n".join(map(json.dumps, objects)))

    def label_node(self, *labels):
        self.run("kubectl", "label", "--overwrite", "node", NODE, *labels)

    def offered(self, resource=GPU):
        """The Node's allocatable and capacity."""
        status = self.node()["status"]
        return int(status["allocatable"].get(resource, 0)), int(status["capacity"].get(resource, 0))

    def node_condition(self, type):
        conditions = self.node()["status"]["conditions"]
        return next((each["status"] for each in conditions if each["type"] == type), None)

    def health_label(self):
        return self.node()["metadata"]["labels"].get(HEALTH_LABEL)

    def taint(self):
        """The value of the agent's taint, or None."""
        taints = self.node()["spec"].get("taints", [])
        return next((each["value"] for each in taints if each["key"] == UNHEALTHY_TAINT), None)

    def start_pod(self, name, limits, **labels):
        container = {"name": "main", "image": BUSYBOX, "resources": {"limits": limits}}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec})
        eventually(lambda: self.pod(name)["status"]["phase"], "Running")

    def container_of(self, pod):
        """The ID of a pod's running container, which changes if it is restarted. None if it does not run."""
        status = self.pod(pod)["status"]["containerStatuses"][0]
        return status["containerID"] if "running" in status["state"] else None

    def devices_in(self, pod):
        """The NVIDIA character devices in a pod's /dev."""
        found = self.run("kubectl", "exec", pod, "--", "find", "/dev", "-type", "c").split()
        return {path for path in found if path.startswith(("/dev/nvidia", "/dev/gdrdrv"))}

    def gpus(self, target=API_TARGET):
        return json.loads(self.run("device-ctl", "--target", target, "get", "gpus", "-o", "json"))["items"]

    def gpu_held_by(self, pod, target=API_TARGET):
        def held():
            gpus = self.gpus(target)
            return [gpu for gpu in gpus if pod in [each.get("pod") for each in gpu["status"].get("allocations", [])]]

        eventually(lambda: len(held()), 1)
        return held()[0]
