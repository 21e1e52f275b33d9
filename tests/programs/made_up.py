"""Made-up machines for `headrace doctor --sysroot`, laid out as Linux lays out its own."""

import json
import os
import shutil
import tarfile

from conftest import Machine

GPU = "0000:1b:00.0"
DRIVE = "0000:1c:00.0"
NAMESPACE = f"sys/bus/pci/devices/{DRIVE}/nvme/nvme0/nvme0n1"
GPU_FOLDER = f"sys/bus/pci/devices/{GPU}"
SWITCH = ("pci0000:16", "0000:16:01.0", "0000:17:00.0")
NVIDIA_FS = "proc/driver/nvidia-fs"
BANNER = "NVRM version: NVIDIA UNIX {}  580.95.05  Release Build  (builder@forge7)  Tue Sep 23\n"
KEYS = 'RegistryDwords: "RMForceStaticBar1=1;RmForceDisableIomapWC=1;"\n'
P2PDMA = {"properties": {"use_pci_p2pdma": True}, "block": {"nvme": {"use_pci_p2pdma": True}}}


class MadeUp:
    """At first healthy: nvidia-fs, and an H100 and an NVMe drive under one switch, at /data."""

    def __init__(self, root):
        self.root = root
        self.observed = {}
        self.write("proc/sys/kernel/osrelease", "6.8.0-45-generic\n")
        self.write("proc/self/limits", "Max locked memory   unlimited   unlimited   bytes\n")
        self.modules("nvidia", "nvidia_fs", "nvme")
        self.symbols("nvme_v2_register_nvfs_dma_ops\t[nvme]", "p2pdma_pgmap_ops")
        self.write("proc/driver/nvidia/version", BANNER.format("Open Kernel Module for x86_64"))
        self.write("proc/driver/nvidia/params", 'RegistryDwords: ""\n')
        self.write("usr/lib/x86_64-linux-gnu/libcuda.so.580.95.05", "")
        self.write("usr/local/cuda-13.0/lib64/libcufile.so.1.15.1", "")
        (root / "usr/local/cuda").symlink_to("/usr/local/cuda-13.0")
        self.write("sys/module/nvme_core/parameters/multipath", "Y\n")
        self.write(f"{NVIDIA_FS}/version", "version: 2.26\n")
        self.write(f"{NVIDIA_FS}/devcount", "16\n")
        self.write(f"{NVIDIA_FS}/modules", "nvme: 1.0\n")
        self.write(f"{NVIDIA_FS}/bridges", "")
        for index in range(16):
            self.write(f"dev/nvidia-fs{index}", "")
        self.settings({"properties": {"allow_compat_mode": True}})
        self.add_gpu((*SWITCH, "0000:18:00.0", GPU))
        self.add_drive("nvme0", (*SWITCH, "0000:18:01.0", DRIVE))
        self.put_data_on(f"{self.pci(DRIVE)}/nvme/nvme0/nvme0n1/nvme0n1p1", partition="1")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(text if isinstance(text, bytes) else os.fsencode(text))

    def fill(self, folder, **files):
        for name, text in files.items():
            self.write(f"{folder}/{name}", f"{text}\n")

    def link(self, path, target):
        link = self.root / path
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(self.root / target, link.parent.resolve()))

    def remove(self, *patterns):
        for path in [path for pattern in patterns for path in self.root.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def modules(self, *names):
        lines = [f"{name} 4096 0 - Live 0xffffffffc0a00000\n" for name in ("ext4", *names)]
        self.write("proc/modules", "".join(lines))

    def symbols(self, *names):
        self.write(
            "proc/kallsyms", "".join(f"ffffffff81000000 T {n}\n" for n in ("_stext", *names))
        )

    def settings(self, content):
        self.write("etc/cufile.json", json.dumps(content, indent=2))

    def observe(self, values):
        """Adds what only a running machine can say, as a bundle keeps it."""
        self.observed |= values
        self.write("headrace/observations", "".join(f"{k}={v}\n" for k, v in self.observed.items()))

    def start_cuda(self):
        self.observe({"cuda.gpus": 1, "cufile.version": "1.15", "path.0": "/data"})
        self.observe({"gpu.0.name": "NVIDIA H100", "gpu.0.address": GPU, "gpu.0.major": 9})

    def pci(self, address):
        real = (self.root / "sys/bus/pci/devices" / address).resolve()
        return str(real.relative_to(self.root.resolve()))

    def add_pci(self, chain, code, node, lanes):
        for depth in range(2, len(chain) + 1):
            folder = "/".join(("sys/devices", *chain[:depth]))
            is_end = depth == len(chain)
            self.fill(folder, vendor="0x10de", numa_node=node, local_cpulist="0-31")
            self.write(f"{folder}/class", f"{code if is_end else '0x060400'}\n")
            for name in ("current", "max"):
                self.write(f"{folder}/{name}_link_speed", "32.0 GT/s PCIe\n")
                self.write(f"{folder}/{name}_link_width", f"{lanes if is_end else 16}\n")
            self.link(f"sys/bus/pci/devices/{chain[depth - 1]}", folder)

    def add_gpu(self, chain, node=0, model="NVIDIA H100 80GB HBM3"):
        self.add_pci(chain, "0x030200", node, 16)
        self.set_bar1(128 << 30, chain[-1])
        self.write(
            f"proc/driver/nvidia/gpus/{chain[-1]}/information",
            f"Model: \t\t {model}\nGPU UUID: \t GPU-5e0c1a7b-1111-2222-3333-0123456789ab\n",
        )

    def set_bar1(self, size, address=GPU):
        bars = [(0xA0000000, 16 << 20), (1 << 44, size)]
        lines = [
            f"{start:#018x} {start + size - 1:#018x} {0x40200:#018x}\n" for start, size in bars
        ]
        self.write(f"{self.pci(address)}/resource", "".join(lines))

    def add_drive(self, name, chain, node=0):
        self.add_pci(chain, "0x010802", node, 4)
        controller = f"{self.pci(chain[-1])}/nvme/{name}"
        self.fill(controller, transport="pcie", serial="S5GXNF0R123456")
        self.fill(f"{controller}/{name}n1", metadata_bytes=0)
        self.fill(f"{controller}/{name}n1/queue", logical_block_size=512)
        return f"{controller}/{name}n1"

    def put_data_on(self, device, **files):
        self.fill(device, dev="259:1", **files)
        self.link("sys/dev/block/259:1", device)
        self.write(
            "run/udev/data/b259:1",
            "E:ID_SERIAL_SHORT=S5GXNF0R123456\nE:ID_FS_TYPE=ext4\nE:ID_FS_USAGE=filesystem\n",
        )
        self.mount("ext4", "rw,data=ordered")

    def stack(self, name, files):
        """Puts a layer of md or device-mapper between the data and the drive."""
        layer = f"sys/devices/virtual/block/{name}"
        self.link(f"{layer}/slaves/nvme0n1", f"{self.pci(DRIVE)}/nvme/nvme0/nvme0n1")
        self.put_data_on(layer, **files)

    def mount(self, kind, options="rw", source="/dev/nvme0n1p1", point="/data"):
        device = "259:1" if kind in ("ext4", "xfs") else "0:53"
        self.write(
            "proc/self/mountinfo",
            "29 1 8:2 / / rw,relatime shared:1 - ext4 /dev/sda2 rw\n"
            f"41 29 {device} / {point} rw,relatime shared:7 - {kind} {source} {options}\n",
        )

    def unload_nvidia_fs(self):
        self.remove(NVIDIA_FS, "dev/nvidia-fs*")
        self.modules("nvidia", "nvme")

    def use_p2pdma(self):
        self.unload_nvidia_fs()
        self.settings(P2PDMA)
        self.write("proc/driver/nvidia/params", KEYS)
        self.write("sys/module/nvme_core/parameters/multipath", "N\n")
        self.fill(f"{self.pci(GPU)}/p2pmem", available=80 << 30)

    def use_network(self, kind, hook=None, options="rw"):
        self.mount(kind, options, source="filer9.example.org:/export")
        # While no process holds its devices, nvidia-fs lists only this, whatever is installed.
        self.write(f"{NVIDIA_FS}/modules", "wekafsio: 1\n")
        self.symbols(*[f"{hook}_register_nvfs_dma_ops\t[client]"] if hook else [])
        self.write("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n")

    def use_weka(self):
        self.use_network("wekafs")
        self.modules("nvidia", "nvidia_fs", "nvidia_peermem")
        self.settings({"properties": {"rdma_dev_addr_list": ["192.0.2.17"]}})

    def use_raid(self, level="raid0"):
        self.stack("md0", {"md/level": level})
        record = f"E:ID_FS_TYPE=ext4\nE:ID_FS_USAGE=filesystem\nE:MD_LEVEL={level}\n"
        self.write("run/udev/data/b259:1", record)

    def use_cufile(self, version):
        self.remove("usr/local/cuda-13.0/lib64/libcufile.so.*")
        self.write(f"usr/local/cuda-13.0/lib64/libcufile.so.{version}", "")

    def remove_gpu(self):
        self.remove(self.pci(GPU), GPU_FOLDER, "proc/driver", "usr", "dev")
        self.modules("nvme")

    def use_multipath(self):
        subsystem = "sys/devices/virtual/nvme-subsystem/nvme-subsys0"
        self.link(f"{subsystem}/nvme0", f"{self.pci(DRIVE)}/nvme/nvme0")
        self.put_data_on(f"{subsystem}/nvme0n1", metadata_bytes=0)

    def set_iommu(self, mode):
        self.fill("sys/kernel/iommu_groups/7", type=mode)
        self.link(f"{self.pci(GPU)}/iommu_group", "sys/kernel/iommu_groups/7")


def doctor(root, *arguments, status=0):
    result = Machine().headrace("doctor", "--sysroot", root, "--json", *arguments, timeout=20)
    assert (result.returncode, result.stderr) == (status, "")
    return json.loads(result.stdout)


def finding(report, name):
    return next(found for found in report["findings"] if found["id"] == name)


def having(report, *statuses):
    return [found["id"] for found in report["findings"] if found["status"] in statuses]


def after(*steps):
    return lambda m: [step(m) for step in steps]


def seen(values):
    return after(MadeUp.start_cuda, lambda m: m.observe(values))


def unpack(bundle):
    with tarfile.open(bundle) as archive:
        archive.extractall(bundle.parent / "unpacked")
    return bundle.parent / "unpacked"
