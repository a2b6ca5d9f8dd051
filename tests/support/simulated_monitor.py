"""A DaemonSet's pod of dcgm-exporter's shape, for a `RepairCluster`."""

import shutil

from deviceapi_agent._repair.monitors.labels import PAUSED_UNTIL
from deviceapi_fake._cluster_store import Key


class SimulatedMonitor:
    """It has every GPU of its node open, and runs while the node's labels allow. They take effect in `let_pass`.

    By default it selects the GPU Operator's label for its name. With `opts_in`, it keeps off a paused node instead.
    """

    def __init__(self, cluster, node, name, minors, *, opts_in=False):
        self.node = node
        self.label = f"nvidia.com/gpu.deploy.{name}"
        self.is_hung = False
        """Whether it ignores being told to stop."""
        self.starts = 0
        self._cluster = cluster
        self._name = name
        self._minors = minors
        self._opts_in = opts_in
        self._pod = Key("pods", "gpu-operator", f"{name}-{node}")
        self._process = cluster.proc(node) / str(1000 + len(cluster.monitors))
        cluster.label_node({"kubernetes.io/hostname": node} if opts_in else {self.label: "true"}, node)
        self.follow_the_labels()

    @property
    def is_running(self):
        return self._pod in self._cluster.store.objects

    def follow_the_labels(self):
        labels = self._cluster.node_labels(self.node)
        is_wanted = PAUSED_UNTIL not in labels if self._opts_in else labels.get(self.label) == "true"
        if is_wanted and not self.is_running:
            self._start()
        elif self.is_running and not (is_wanted or self.is_hung):
            shutil.rmtree(self._process)
            self._cluster.store.delete(self._pod)

    def _start(self):
        terms = {"nodeSelectorTerms": [{"matchExpressions": [{"key": PAUSED_UNTIL, "operator": "DoesNotExist"}]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
        placement = {"affinity": affinity} if self._opts_in else {"nodeSelector": {self.label: "true"}}
        pod = {"metadata": {"name": self._pod.name}, "spec": {"nodeName": self.node, **placement}}
        uid = self._cluster.store.create(self._pod, pod)["metadata"]["uid"]
        (self._process / "fd").mkdir(parents=True)
        (self._process / "cmdline").write_text(f"/usr/bin/{self._name}\0")
        (self._process / "cgroup").write_text(f"0::/../kubepods-besteffort-pod{uid.replace('-', '_')}.slice/a.scope\n")
        for minor in self._minors:
            (self._process / f"fd/{minor + 3}").symlink_to(f"/dev/nvidia{minor}")
        self.starts += 1
