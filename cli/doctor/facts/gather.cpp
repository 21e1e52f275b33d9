#include "doctor/facts/gather.hpp"

namespace headrace::diagnose {

std::string Facts::variable(const std::string& name) const {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : base::lower_case(found->second);
}

Facts gather(MachineFiles& files, const Observations& observed, Names paths) {
  Facts facts{.child_failure = observed.text("child.failure"),
              .child_log = observed.text("child.log")};
  for (const auto& [key, value] : observed.values) {
    if (key.starts_with("env.")) facts.environment[key.substr(4)] = value;
  }
  gather_software(files, observed, facts);
  gather_places(files, observed, std::move(paths), facts);
  gather_devices(files, observed, facts);
  return facts;
}

}  // namespace headrace::diagnose
