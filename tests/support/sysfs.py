"""RDMA devices in a folder that is laid out as Linux lays out /sys."""

import os


class SysfsTree:
    def __init__(self, root):
        self.root = root
        (root / "sys/class").mkdir(parents=True)

    def add(self, device, address, *, ports=1, link_layer="InfiniBand", vendor="0x15b3", interface=None):
        """Adds an active 400G device behind a PCIe switch, and returns the folder of its PCI function."""
        function = self.root / "sys/devices/pci0000:15/0000:15:01.0/0000:16:00.0" / address
        self.write(function, vendor=vendor, device="0x1021", numa_node=-1, current_link_width=16)
        self.link(self.root / "sys/bus/pci/devices" / address, function)
        self.link(function / "driver", self.root / "sys/bus/pci/drivers/mlx5_core")
        self.link(function / "infiniband" / device / "device", function)
        for number in range(1, ports + 1):
            port = function / f"infiniband/{device}/ports/{number}"
            self.write(port, state="4: ACTIVE", phys_state="5: LinkUp", link_layer=link_layer)
            self.write(port, rate="400 Gb/sec (4X NDR)")
            self.write(port / "counters", link_downed=0, symbol_error=0)
        if interface:
            (function / "net" / interface).mkdir(parents=True)
            self.link(self.root / "sys/class/net" / interface, function / "net" / interface)
        self.link(self.folder_of(device), function / "infiniband" / device)
        return function

    def folder_of(self, device):
        return self.root / "sys/class/infiniband" / device

    def port(self, device, number=1):
        return self.folder_of(device) / f"ports/{number}"

    def write(self, folder, **files):
        """Each file changes at once, as the kernel's do."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (draft := folder / "draft").write_text(f"{text}\n")
            draft.replace(folder / name)

    def link(self, path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))
