"""Healthy machines and each known fault, as changes to a made-up machine."""

from made_up import (
    BANNER,
    GPU,
    GPU_FOLDER,
    KEYS,
    NAMESPACE,
    NVIDIA_FS,
    P2PDMA,
    SWITCH,
    MadeUp,
    after,
    seen,
)

PROPRIETARY = BANNER.format("x86_64 Kernel Module")

SETTINGS_OF_1_20 = {
    "logging": {"max_file_size_mb": 32},
    "properties": {
        "allow_rdma_token_reset": False,
        "compat_odirect_unaligned_read_split": False,
        "compat_odirect_unaligned_read_split_min_size_kb": 128,
        "gpu_bounce_buffer_mode": "default",
        "rdma_multipath_enabled": False,
        "vanilla_posix_io_mode": False,
    },
    "fs": {"panfs": {"use_pci_p2pdma": False}},
    "block": {"raid1": {"use_pci_p2pdma": False}, "raid10": {"use_pci_p2pdma": False}},
    "miscellaneous": {"enable_static_config": False},
    "sparse": {"p2p_compat_enable": True},
}

HEALTHY = {
    "nvidia-fs": lambda m: None,
    "xfs": lambda m: m.mount("xfs"),
    "raid0": MadeUp.use_raid,
    "multipath": MadeUp.use_multipath,
    "iommu in pass-through": lambda m: m.set_iommu("identity"),
    "acs elsewhere": lambda m: m.write(f"{NVIDIA_FS}/bridges", "0000:97:01.0\n"),
    "idle gpu": lambda m: m.fill(GPU_FOLDER, current_link_speed="2.5 GT/s PCIe"),
    "container": lambda m: m.write(".dockerenv", ""),
    "no cufile.json": lambda m: m.remove("etc/cufile.json"),
    "p2pdma": MadeUp.use_p2pdma,
    "virtiofs": lambda m: (
        m.use_p2pdma(),
        m.mount("virtiofs"),
        m.settings(P2PDMA | {"fs": {"virtiofs": {"use_pci_p2pdma": True}}}),
    ),
    "nfs": lambda m: m.use_network("nfs4", "rpcrdma", "rw,proto=rdma"),
    "lustre": lambda m: m.use_network("lustre", "lustre_v1"),
    "lustre, while cuFile is open": lambda m: (
        m.use_network("lustre"),
        m.write(f"{NVIDIA_FS}/modules", "lnet: 0.7.0\n"),
    ),
    "beegfs": lambda m: m.use_network("beegfs", "beegfs_v1"),
    "scatefs": lambda m: m.use_network("scatefs", "scatefs"),
    "panfs": lambda m: (m.use_network("panfs", "panfs"), m.use_cufile("1.19.1")),
    "scaleflux": lambda m: (
        m.put_data_on("sys/devices/virtual/block/sfdv0n1"),
        m.symbols("sfxv_v1_register_nvfs_dma_ops"),
    ),
    "nvmesh": lambda m: (
        m.put_data_on("sys/devices/virtual/block/nvmesh0"),
        m.symbols("nvmesh_v1_register_nvfs_dma_ops"),
    ),
    "raid1": lambda m: (m.use_raid("raid1"), m.use_cufile("1.19.0")),
    "raid10 by p2pdma": lambda m: (
        m.use_p2pdma(),
        m.use_raid("raid10"),
        m.use_cufile("1.20.1"),
        m.write("proc/sys/kernel/osrelease", "7.2.1\n"),
        m.settings(P2PDMA | {"block": {"raid10": {"use_pci_p2pdma": True}}}),
    ),
    "p2pdma on rhel 9.4": lambda m: (
        m.use_p2pdma(),
        m.write("proc/sys/kernel/osrelease", "5.14.0-427.13.1.el9_4.x86_64\n"),
    ),
    "the cufile of cuda 12": lambda m: m.use_cufile("1.14.1"),
    "the settings of cufile 1.20": lambda m: m.settings(SETTINGS_OF_1_20),
    "weka": MadeUp.use_weka,
    "an old nvidia-fs on the proprietary driver": lambda m: (
        m.write("proc/driver/nvidia/version", PROPRIETARY),
        m.write(f"{NVIDIA_FS}/version", "version: 2.16\n"),
    ),
    "keys in hexadecimal": lambda m: (
        m.use_p2pdma(),
        m.write("proc/driver/nvidia/params", KEYS.replace("=1", "=0x1")),
    ),
    "compat forbidden": lambda m: m.settings({"properties": {"allow_compat_mode": False}}),
    "newer libcuda": lambda m: (m.start_cuda(), m.observe({"cuda.library": "590.44.01"})),
}


def file(path, text):
    return lambda m: m.write(path, text)


def without(*patterns):
    return lambda m: m.remove(*patterns)


def setting(content):
    return lambda m: m.settings(content)


def kernel_update(release, version):
    return after(
        MadeUp.unload_nvidia_fs,
        file("proc/sys/kernel/osrelease", release),
        file(f"lib/modules/{release}/modules.dep", "kernel/fs/xfs/xfs.ko.zst:\n"),
        file(f"usr/src/nvidia-fs-{version}/dkms.conf", ""),
    )


def p2pdma(step):
    return after(MadeUp.use_p2pdma, step)


# The change; then the finding, words of its cause, and words of its fix.
OBSTACLES = {
    "proprietary driver": (
        after(
            MadeUp.unload_nvidia_fs,
            file("proc/driver/nvidia/version", PROPRIETARY),
        ),
        ("open-module", "nvidia_p2p_", "nvidia-open"),
    ),
    "proprietary, with the first nvidia-fs that needs the open module": (
        after(
            file("proc/driver/nvidia/version", PROPRIETARY),
            file(f"{NVIDIA_FS}/version", "version: 2.17.5\n"),
        ),
        ("open-module", "nvidia_p2p_", "nvidia-open"),
    ),
    "volta, which the open module cannot drive": (
        after(file("proc/driver/nvidia/version", PROPRIETARY), seen({"gpu.0.name": "Tesla V100"})),
        ("open-module", "before Turing", "Keep this driver"),
    ),
    "driver 560": (
        p2pdma(
            after(
                MadeUp.start_cuda,
                file("proc/driver/nvidia/version", "NVRM version: Open Kernel Module 560.35.03\n"),
            )
        ),
        ("p2pdma-driver", "565.47", "nvidia-open"),
    ),
    "p2pdma off by variable": (
        after(
            MadeUp.use_p2pdma,
            lambda m: m.mount("virtiofs"),
            seen({"env.CUFILE_USE_PCIP2PDMA": "false"}),
        ),
        ("p2pdma-setting", "not turned on", "unset CUFILE_USE_PCIP2PDMA"),
    ),
    "metadata on an older kernel": (
        after(
            without(f"{NAMESPACE}/metadata_bytes"),
            file(f"{NAMESPACE}/integrity/format", "T10-DIF-TYPE1-CRC\n"),
        ),
        ("nvme-metadata", "protect", "ERASES"),
    ),
    "denied device": (
        setting({"denylist": {"devices": ["/dev/nvme0n1"]}}),
        ("denylist", "denies", "devices"),
    ),
    "denied file system": (
        setting({"denylist": {"filesystems": ["ext4"]}}),
        ("denylist", "denies", "filesystems"),
    ),
    "empty settings": (file("etc/cufile.json", ""), ("settings", "parsed", "sudoedit /etc/cuf")),
    "nvme without hooks": (
        after(file(f"{NVIDIA_FS}/modules", ""), lambda m: m.symbols()),
        ("storage-driver", "no hooks", "mlnx-nvme-dkms"),
    ),
    "doca 26.01": (
        file("sys/module/mlx_compat/version", "26.01-1.0.0\n"),
        ("storage-driver", "26.04", "doca-ofed"),
    ),
    "ext4 by default": (
        lambda m: m.mount("ext4"),
        ("ext4-mode", "not found in mount table", "data=ordered"),
    ),
    "ext4 in writeback": (
        after(
            lambda m: m.mount("ext4"), file("proc/fs/ext4/nvme0n1p1/options", "data=writeback\n")
        ),
        ("ext4-mode", "data=writeback", "fstab"),
    ),
    "geforce": (
        file(f"proc/driver/nvidia/gpus/{GPU}/information", "Model: NVIDIA GeForce RTX 4090\n"),
        ("gpu", "-22", "data-centre"),
    ),
    "no rdma": (seen({"gpu.0.rdma": 0, "gpu.0.dmabuf": 0}), ("gpu", "not offer", "data-centre")),
    "no registry keys": (
        p2pdma(file("proc/driver/nvidia/params", 'RegistryDwords: ""\n')),
        ("p2pdma-driver", "801", "RMForceStaticBar1=1;RmForceDisableIomapWC=1;"),
    ),
    "ampere": (p2pdma(seen({"gpu.0.major": 8})), ("p2pdma-driver", "ForceP2P=0", "ForceP2P=0")),
    "turing": (p2pdma(seen({"gpu.0.major": 7})), ("p2pdma-driver", "Ampere", "nvidia-fs")),
    "old kernel": (
        p2pdma(file("proc/sys/kernel/osrelease", "5.15.0-1\n")),
        ("p2pdma-kernel", "6.2", "linux-generic"),
    ),
    "kernel without p2pdma": (p2pdma(lambda m: m.symbols()), ("p2pdma-kernel", "built", "linux")),
    "p2pdma on raid": (p2pdma(MadeUp.use_raid), ("p2pdma-kernel", "7.1", "nvidia-fs")),
    "multipath": (
        p2pdma(file("sys/module/nvme_core/parameters/multipath", "Y\n")),
        ("nvme-multipath", "is on", "multipath=N"),
    ),
    "no p2p memory": (p2pdma(without(f"{GPU_FOLDER}/p2pmem")), ("p2pdma-memory", "no", "efifb")),
    "half of the setting": (
        p2pdma(setting({"properties": {"use_pci_p2pdma": True}})),
        ("p2pdma-setting", "not turned on", "block.nvme.use_pci_p2pdma"),
    ),
    "overlay": (lambda m: m.mount("overlay"), ("file-system", "5027", "NVMe")),
    "zfs": (lambda m: m.mount("zfs"), ("file-system", "1.17", "NVMe")),
    "tmpfs": (
        after(lambda m: m.mount("tmpfs"), seen({"cufile.version": "1.17"})),
        ("file-system", "compat mode only", "NVMe"),
    ),
    "nfs over tcp": (
        lambda m: m.use_network("nfs", "rpcrdma", "rw,proto=tcp"),
        ("file-system", "RDMA", "proto=rdma"),
    ),
    "no udev": (without("run/udev"), ("udev", "5027", "/run/udev:/run/udev:ro")),
    "raid unknown to udev": (
        lambda m: m.stack("md0", {"md/level": "raid0"}),
        ("udev", "MD_LEVEL", "md-raid"),
    ),
    "lvm": (
        lambda m: m.stack("dm-0", {"dm/uuid": "LVM-Zq81mKc3"}),
        ("block-device", "Unsupported block device", "directly on an NVMe"),
    ),
    "dm-crypt": (
        lambda m: m.stack("dm-0", {"dm/uuid": "CRYPT-LUKS2-77"}),
        ("block-device", "encrypted", "NVMe"),
    ),
    "raid5": (lambda m: m.stack("md0", {"md/level": "raid5"}), ("block-device", "RAID0", "RAID0")),
    "sata": (
        lambda m: m.put_data_on("sys/devices/ata1/block/sdb"),
        ("block-device", "SATA", "NVMe"),
    ),
    "virtio, and nothing installed": (
        after(MadeUp.unload_nvidia_fs, lambda m: m.put_data_on("sys/devices/virtio1/block/vda")),
        ("block-device", "virtio", "NVMe"),
    ),
    "nvme over tcp": (
        file(f"{NAMESPACE}/../transport", "tcp\n"),
        ("block-device", "RDMA", "-t rdma"),
    ),
    "metadata": (
        file(f"{NAMESPACE}/metadata_bytes", "8\n"),
        ("nvme-metadata", "protect", "ERASES"),
    ),
    "no O_DIRECT": (seen({"path.0.direct": 0}), ("direct-io", "O_DIRECT", "ext4")),
    "no device nodes": (
        after(file(".dockerenv", ""), without("dev/nvidia-fs*")),
        ("device-nodes", "standard input", "--device"),
    ),
    "wsl": (
        file("proc/sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2\n"),
        ("platform", "abort", "native Linux"),
    ),
    "nvidia-fs absent": (MadeUp.unload_nvidia_fs, ("nvidia-fs", "not loaded", "nvidia-fs-dkms")),
    "nvidia-fs not loaded": (
        after(
            MadeUp.unload_nvidia_fs,
            file("lib/modules/6.8.0-45-generic/modules.dep", "updates/dkms/nvidia-fs.ko.zst:\n"),
        ),
        ("nvidia-fs", "installed, but", "modprobe nvidia-fs"),
    ),
    "kernel 6.5": (kernel_update("6.5.0-14", "2.17.5"), ("nvidia-fs", "2.19.6", "nvidia-fs-dkms")),
    "kernel 6.17": (kernel_update("6.17.0-5", "2.26.6"), ("nvidia-fs", "2.28.2", "nvidia-fs-dkms")),
    "not rebuilt": (kernel_update("6.8.0-50", "2.26.6"), ("nvidia-fs", "not built", "dkms auto")),
    "nvidia-fs 2.9": (
        file(f"{NVIDIA_FS}/version", "version: 2.9\n"),
        ("nvidia-fs", "2.12", "dkms"),
    ),
    "no cufile": (seen({"cufile.problem": "absent"}), ("cufile", "not load", "libcufile-13")),
    "no cufile, and a driver for cuda 12": (
        seen({"cufile.problem": "absent", "cuda.version": 12080}),
        ("cufile", "not load", "libcufile-12"),
    ),
    "p2pdma with an old cufile": (
        p2pdma(lambda m: m.use_cufile("1.11.1")),
        ("p2pdma-setting", "1.13", "libcufile"),
    ),
    "p2pdma on rhel 9.3": (
        p2pdma(file("proc/sys/kernel/osrelease", "5.14.0-362.8.1.el9_3.x86_64\n")),
        ("p2pdma-kernel", "RHEL 9.4", "dnf"),
    ),
    "raid1 with an old cufile": (
        after(lambda m: m.use_raid("raid1"), lambda m: m.use_cufile("1.18.1")),
        ("block-device", "1.19", "nvidia-cufile"),
    ),
    "raid1 on raid5": (
        after(
            lambda m: m.use_cufile("1.19.1"),
            lambda m: m.use_raid("raid1"),
            file("sys/devices/virtual/block/md1/md/level", "raid5\n"),
            lambda m: m.link(
                "sys/devices/virtual/block/md0/slaves/md1", "sys/devices/virtual/block/md1"
            ),
        ),
        ("block-device", "RAID levels", "NVMe"),
    ),
    "panfs with an old cufile": (
        lambda m: m.use_network("panfs", "panfs"),
        ("file-system", "1.19", "nvidia-cufile"),
    ),
    "lustre without hooks": (
        lambda m: m.use_network("lustre", "nvme_v1"),
        ("storage-driver", "lnet has no hooks", "vendor's client"),
    ),
    "compat by file": (
        setting({"properties": {"force_compat_mode": True}}),
        ("settings", "forced", "force_compat_mode"),
    ),
    "compat by variable": (
        seen({"env.CUFILE_FORCE_COMPAT_MODE": "TRUE"}),
        ("settings", "forced", "unset"),
    ),
    "denied mount": (
        setting({"denylist": {"mounts": ["/x", "/data"]}}),
        ("denylist", "denies", "mou"),
    ),
    "denied driver": (
        setting({"denylist": {"drivers": ["nvme"]}}),
        ("denylist", "denies", "drivers"),
    ),
    "port down": (
        after(MadeUp.use_weka, file("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n")),
        ("rdma-ports", "No RDMA port", "rdma link"),
    ),
    "no peermem": (
        after(MadeUp.use_weka, lambda m: m.modules("nvidia", "nvidia_fs")),
        ("rdma-memory", "cannot reach", "nvidia_peermem"),
    ),
    "no address": (
        after(MadeUp.use_weka, setting({})),
        ("rdma-addresses", "no RDMA address", "rdma_dev_addr_list"),
    ),
    "compat for no known reason": (
        seen({"path.0.cuda:0.read.route": "staged", "path.0.cuda:0.read.refusal": "compat"}),
        ("transfer", "not direct", "CUFILE_LOGGING_LEVEL"),
    ),
}
WARNINGS = {
    "small bar1": (lambda m: m.set_bar1(256 << 20), ("bar1", "large registrations", "Resizable")),
    "small bar1 behind a 64-bit bar0": (
        file(f"{GPU_FOLDER}/resource", "0x0 0xffffff 0x4\n0x0 0x0 0x0\n0x1000000 0x1ffffff 0xc\n"),
        ("bar1", "is small", "Resizable"),
    ),
    "full bar1": (seen({"gpu.0.bar1_used": 127 << 30}), ("bar1", "used up", "Register less")),
    "pinned limit": (
        setting({"properties": {"max_device_pinned_mem_size_kb": 65536}}),
        ("pinned-limit", "large registrations", "cufile.json"),
    ),
    "small pieces": (
        setting({"properties": {"max_direct_io_size_kb": 64}}),
        ("io-size", "pieces", "cufile.json"),
    ),
    "small cache": (
        setting({"properties": {"max_device_cache_size_kb": 1024}}),
        ("device-cache", "16 MiB", "cufile.json"),
    ),
    "small batches": (
        setting({"properties": {"io_batchsize": 16}}),
        ("batch-size", "128", "cufile.json"),
    ),
    "lustre's threshold": (
        after(HEALTHY["lustre"], setting({"fs": {"lustre": {"posix_gds_min_kb": 4096}}})),
        ("small-transfers", "host memory", "cufile.json"),
    ),
    "settings that are not there": (
        seen({"env.CUFILE_ENV_PATH_JSON": "/opt/cufile.json"}),
        ("settings", "names no file", "unset"),
    ),
    "iommu": (lambda m: m.set_iommu("DMA-FQ"), ("iommu", "-5", "weakens")),
    "acs": (file(f"{NVIDIA_FS}/bridges", "0000:18:01.0\n"), ("acs", "slower", "0000:18:01.0")),
    "narrow uplink": (
        file(f"sys/bus/pci/devices/{SWITCH[2]}/current_link_width", "8\n"),
        ("link", "slower than", SWITCH[2]),
    ),
    "slow under load": (seen({"gpu.0.link_speed": "8.0 GT/s PCIe"}), ("link", "slower", GPU)),
    "other socket": (
        lambda m: m.put_data_on(m.add_drive("nvme1", ("pci0000:97", "0000:98:00.0"), node=1)),
        ("distance", "different NUMA nodes", "socket"),
    ),
    "memlock": (
        file("proc/self/limits", "Max locked memory  65536  65536  bytes\n"),
        ("memlock", "too low", "memlock"),
    ),
    "p2pdma asked for, and nvidia-fs serves": (
        setting(P2PDMA),
        ("nvme-multipath", "is on", "multipath=N"),
    ),
    "forced route": (seen({"env.HEADRACE_ROUTE": "staged"}), ("forced-route", "forced", "unset")),
    "writes fail": (
        seen({"path.0.cuda:0.read.route": "gds", "path.0.cuda:0.write.route": "staged"}
             | {"path.0.cuda:0.write.refusal": "Input/output error"}),
        ("write", "IOMMU", "cufile.log"),
    ),
}  # fmt: skip
FAULTS = {
    "no reboot": (
        file("usr/lib/x86_64-linux-gnu/libcuda.so.580.105.08", ""),
        ("driver", "no reboot", "sudo reboot"),
    ),
    "fabric manager": (
        lambda m: m.observe({"cuda.error": 802, "cuda.problem": "not ready"}),
        ("driver", "fabric manager", "'nvidia-fabricmanager=580.95.05-*'"),
    ),
}
NO_GPU = {
    "old driver": (
        lambda m: m.observe({"cuda.error": 35, "cuda.problem": "too old"}),
        ("driver", "too old", "nvidia-open"),
    ),
    "hidden": (
        lambda m: m.observe(
            {"cuda.error": 100, "cuda.problem": "no GPU", "env.CUDA_VISIBLE_DEVICES": ""}
        ),
        ("driver", "hides", "unset CUDA_VISIBLE_DEVICES"),
    ),
    "not loaded": (
        after(without("proc/driver/nvidia"), lambda m: m.modules("nvme")),
        ("driver", "not loaded", "nvidia-open"),
    ),
}
