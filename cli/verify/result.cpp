#include "verify/result.hpp"

#include <array>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "command.hpp"
#include "output.hpp"

namespace headrace::cli::verify {
namespace {

const char* name_of(Status status) {
  return std::array{"passed", "failed", "skipped"}[static_cast<std::size_t>(status)];
}

std::vector<std::string> notes_of(const CheckReport& checks) {
  std::vector<std::string> notes = checks.target.notes;
  for (const Result& result : checks.results) add_new_notes(notes, result.notes);
  return notes;
}

Json json_of(const Result& result) {
  Json check{{"name", result.name}, {"status", name_of(result.status)}, {"detail", result.detail}};
  if (!result.routes.empty()) check["routes"] = result.routes;
  if (const auto& byte = result.wrong_byte) {
    const auto or_null = [](auto offset) { return offset ? Json(*offset) : Json{}; };
    check["wrong_byte"] = {{"file_offset", or_null(byte->file_offset)},
                           {"memory_offset", or_null(byte->memory_offset)},
                           {"expected", byte->expected},
                           {"found", byte->found},
                           {"count", byte->count}};
  }
  return check;
}

void print_for_programs(const CheckReport& checks) {
  Json document{{"kind", checks.kind}, {"target", to_string(checks.target.device)}};
  for (const Status status : {Status::passed, Status::failed, Status::skipped}) {
    document[name_of(status)] = checks.count(status);
  }
  document["checks"] = Json::array();
  for (const Result& result : checks.results) document["checks"].push_back(json_of(result));
  document["notes"] = notes_of(checks);
  print_json(document);
}

void print_for_people(const CheckReport& checks) {
  fmt::print("Checked {} with {}\n", checks.subject, checks.target.description);
  for (const Result& result : checks.results) {
    const bool has_failed = result.status == Status::failed;
    if (checks.lists_only_failures && !has_failed) continue;
    fmt::print("  {:<7} {:<27}  {}\n", has_failed ? "FAILED" : name_of(result.status),
               base::printable(result.name), base::printable(result.detail));
  }
  print_notes(notes_of(checks));
  fmt::print("{} passed, {} failed, {} skipped\n", checks.count(Status::passed),
             checks.count(Status::failed), checks.count(Status::skipped));
}

}  // namespace

int print_checks(const CheckReport& checks, bool as_json) {
  as_json ? print_for_programs(checks) : print_for_people(checks);
  return checks.count(Status::failed) == 0 ? done : failed;
}

}  // namespace headrace::cli::verify
