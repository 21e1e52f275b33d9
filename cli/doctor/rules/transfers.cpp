// What came of the trial transfers.

#include <fmt/core.h>

#include "doctor/rules/fixes.hpp"
#include "doctor/rules/rules.hpp"

namespace headrace::diagnose {
namespace {

const char* proof_of_gds(const CuFile& cufile) {
  return cufile.has_statistics == false ? "cuFile moved data with compat mode forbidden"
                                        : "cuFile's statistics show that it was direct";
}

}  // namespace

Finding check_read(const Pair& pair, const Trial* read, bool is_explained) {
  const Check check{"transfer", pair.subject()};
  const std::string& failure = pair.facts.child_failure;
  if (read == nullptr && pair.place.untried.empty() && !failure.empty()) {
    return check.fault("A trial transfer did not finish", "its process " + failure,
                       fixes::kernel_log);
  }
  if (read == nullptr) {
    return check.unknown(
        "No transfer was tried",
        pair.place.untried.empty() ? "the machine is a saved one" : pair.place.untried,
        "# On that machine, name a file with data, or a folder you can write:\n"
        "headrace doctor " +
            shell_word(pair.place.path));
  }
  if (!read->error.empty())
    return check.fault("A trial transfer failed", read->error, fixes::trace(pair.place));
  const std::string summary =
      fmt::format("A trial read arrived intact, by the route {}", read->route);
  if (read->route == "gds") return check.ok(summary, proof_of_gds(pair.facts.cufile));
  if (read->refusal.empty()) return check.ok(summary, "its bytes equal those of a plain read");
  const std::string evidence = "the engine refused gds: " + read->refusal;
  if (is_explained) return check.ok(summary, evidence);
  return check.fail("No check fails, and yet a trial read was not direct", evidence,
                    fixes::trace(pair.place));
}

Finding check_write(const Pair& pair, const Trial& write) {
  const Check check{"write", pair.subject()};
  if (!write.error.empty()) {
    return check.fault("A trial write failed", write.error, fixes::trace(pair.place));
  }
  if (write.route == "gds") {
    return check.ok("A trial write arrived intact, by the route gds",
                    proof_of_gds(pair.facts.cufile));
  }
  return check.warn("Reads are direct, but writes are not; with an I/O error, suspect the IOMMU",
                    write.refusal, fixes::trace(pair.place));
}

}  // namespace headrace::diagnose
