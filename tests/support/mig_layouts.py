"""Makes a simulated node lose its MIG layouts as a real one does."""

from deviceapi.wire.device_v1alpha1 import Hardware


class MigLayouts:
    """Every reboot of the node loses them all. MIG mode outlasts that only on Ampere."""

    def __init__(self, node):
        self._node = node
        self._reboot_keeping_layouts = node.reboot
        node.reboot = self._reboot
        self.lost = {}
        """The hardware that each GPU had before it lost its layout, until that is made again."""

    def lose(self, gpu):
        before = self._node.gpus[gpu]
        if before.mig_devices:
            self.lost[gpu] = before
        after = Hardware.FromString(before.SerializeToString())
        after.ClearField("mig_devices")
        after.mig_enabled = before.mig_enabled and before.architecture == "Ampere"
        self._node.gpus = self._node.gpus | {gpu: after}

    def make_again(self, *gpus):
        """With no GPU named, it does what NVIDIA's MIG manager does when it starts."""
        for gpu in gpus or list(self.lost):
            if gpu in self.lost:
                self._node.gpus = self._node.gpus | {gpu: self.lost.pop(gpu)}

    def _reboot(self):
        self._reboot_keeping_layouts()
        for gpu in self._node.gpus:
            self.lose(gpu)
