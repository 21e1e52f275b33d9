#include "code_checks.hpp"

void headrace::fuzz_fatbin(std::string_view input) {
  compute::require_sound(compute::read_fatbin(input), input);
}
