#include "code_checks.hpp"

void headrace::fuzz_ptx(std::string_view input) {
  if (compute::format_of(input) != compute::CodeFormat::ptx) return;
  compute::require_sound(compute::read_contents(input), input);
}
