#pragma once

#include "doctor/facts/facts.hpp"
#include "doctor/facts/machine_files.hpp"
#include "doctor/facts/observations.hpp"

// From files and observations to facts. Nothing here fails: what cannot be read stays unknown.
namespace headrace::diagnose {

/// All but the log. `paths` are absolute; none means those that were observed, or else the root.
[[nodiscard]] Facts gather(MachineFiles& files, const Observations& observed, Names paths);

/// The parts of `gather`.
void gather_software(MachineFiles& files, const Observations& observed, Facts& facts);
void gather_places(MachineFiles& files, const Observations& observed, Names paths, Facts& facts);
void gather_devices(MachineFiles& files, const Observations& observed, Facts& facts);

/// The PCI addresses in a path under /sys/devices, from the top down.
[[nodiscard]] Names pci_chain(std::string_view path);

}  // namespace headrace::diagnose
