#pragma once

#include <string>

#include "doctor/facts/facts.hpp"

// Fixes that more than one rule gives. Package names are those of NVIDIA's Ubuntu repositories.
// People paste them on shared machines, so none reboots, unmounts or overwrites a file.
namespace headrace::cli::doctor::fixes {

inline constexpr const char* open_driver =
    "# This driver supports Turing and later GPUs, but not the V100. Reboot afterwards.\n"
    "sudo apt-get install nvidia-open";

inline constexpr const char* nvidia_fs =
    "sudo apt-get install \"linux-headers-$(uname -r)\" nvidia-fs-dkms && sudo modprobe nvidia-fs";

inline constexpr const char* storage_hooks =
    "# Install the patched storage drivers from NVIDIA's DOCA repository, 26.04 or later.\n"
    "# Reboot afterwards.\n"
    "sudo apt-get install doca-ofed mlnx-nvme-dkms mlnx-nfsrdma-dkms &&\n"
    "  sudo update-initramfs -u -k all";

inline constexpr const char* newest_cufile =
    "# Run this where Headrace is installed. It needs driver 580 or later.\n"
    "pip install --upgrade nvidia-cufile";

inline constexpr const char* nothing_to_do =
    "# No fix is needed: Headrace works without GDS. This shows how fast:\n"
    "headrace bench";

inline constexpr const char* ordered_mode =
    "# Add data=ordered to the mount's options in /etc/fstab, and mount it again.\n"
    "# For /, add rootflags=data=ordered to the kernel's command line instead.\n"
    "sudoedit /etc/fstab";

inline constexpr const char* udev =
    "# In a container, start it with: -v /run/udev:/run/udev:ro\n"
    "# On the host, have udev look again:\n"
    "sudo udevadm trigger --subsystem-match=block --action=change";

inline constexpr const char* bare_nvme =
    "# Keep the data on ext4 or XFS directly on an NVMe drive, or on an md RAID0 of them.\n"
    "# This lists the NVMe drives:\n"
    "lsblk -I 259 -o NAME,SIZE,FSTYPE,MOUNTPOINT";

inline constexpr const char* iommu =
    "# Add iommu=pt to GRUB_CMDLINE_LINUX, or else intel_iommu=off or amd_iommu=off.\n"
    "# Either weakens the isolation of devices from memory. Reboot afterwards.\n"
    "sudoedit /etc/default/grub && sudo update-grub";

inline constexpr const char* bar1 =
    "# Register less memory at once, or turn on Above 4G Decoding and Resizable BAR in firmware.\n"
    "nvidia-smi -q -d MEMORY";

inline constexpr const char* peer_memory = "sudo modprobe nvidia_peermem";

inline constexpr const char* kernel_log =
    "# On a slow machine, allow more time with --timeout. Else look here:\n"
    "sudo dmesg | tail -n 30";

/// Installs the cuFile of the newest CUDA that the driver and the GPUs can run.
[[nodiscard]] std::string install_cufile(const Facts& facts);

/// Opens cuFile's settings in an editor, after the comment `what` if there is one.
[[nodiscard]] std::string edit_settings(const CuFileSettings& settings, std::string_view what = {});

/// Tries every route at `place`, with cuFile's log at its most detailed.
[[nodiscard]] std::string trace(const Place& place);

}  // namespace headrace::cli::doctor::fixes
