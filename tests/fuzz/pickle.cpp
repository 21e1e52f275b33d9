#include "tensors/formats/pickle.hpp"

#include "pytorch_checks.hpp"

// The pickle alone, since in an archive its checksum would turn most changes away.
void headrace::fuzz_pickle(std::string_view input) {
  using namespace tensors;
  const auto whole = pickle::read(input, "");
  if (!whole) return;
  constexpr std::uint64_t storage_size = 96;
  pytorch::Storages storages;
  for (char key = '0'; key <= '9'; ++key) {
    storages[std::string{key}] = {.size = storage_size, .checksum = 1};
  }
  require_sound(pytorch::describe(*whole, storages, ""), storage_size);
}
