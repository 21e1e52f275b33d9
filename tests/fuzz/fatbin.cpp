#include "code_checks.hpp"

void headrace::fuzz(std::string_view input) {
  compute::require_sound(compute::read_fatbin(input), input);
}
