#include "code_checks.hpp"

void headrace::fuzz_cubin(std::string_view input) {
  compute::require_sound(compute::read_cubin(input), input);
}
