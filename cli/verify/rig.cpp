#include "verify/rig.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "bench/random_data.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::verify {
namespace {

std::filesystem::path make_hidden_folder(const std::filesystem::path& parent) {
  std::string path = parent / ".headrace-XXXXXX";
  if (::mkdtemp(path.data()) != nullptr) return path;
  throw base::system_error(errno, "make a scratch folder in", parent.native());
}

}  // namespace

Rig::Rig(const std::filesystem::path& parent, Engine engine, Device device, std::uint64_t seed)
    : engine_{std::move(engine)},
      device_{device},
      seed_{seed},
      folder_{make_hidden_folder(parent)} {}

Rig::~Rig() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

Bytes Rig::random_bytes(std::size_t size) {
  Bytes bytes(size);
  bench::fill_random(bytes, seed_++);
  return bytes;
}

Buffer Rig::upload(std::span<const std::byte> bytes) const {
  Buffer buffer{bytes.size(), device_};
  copy(buffer, bytes);
  return buffer;
}

File Rig::file_with(Bytes bytes) const {
  const storage::OpenFile plain{path("data"), O_RDWR | O_CREAT | O_TRUNC};
  plain.write_fully({0, bytes.data(), bytes.size()});
  return File{plain.path(), Mode::update, engine_};
}

Bytes contents_of(const std::filesystem::path& path) {
  const storage::OpenFile plain{path, O_RDONLY};
  Bytes bytes(plain.version().size);
  plain.read_fully({0, bytes.data(), bytes.size()});
  return bytes;
}

void require(bool holds, std::string_view otherwise) {
  if (!holds) throw std::runtime_error{std::string{otherwise}};
}

void require_bytes(std::string_view what, std::span<const std::byte> found,
                   std::span<const std::byte> expected) {
  require(found.size() == expected.size(),
          fmt::format("{} has {} bytes, not {}", what, found.size(), expected.size()));
  Bytes on_host(found.size());
  copy(on_host, found);
  const auto [wrong, right] = std::ranges::mismatch(on_host, expected);
  if (wrong == on_host.end()) return;
  throw std::runtime_error{fmt::format("byte {} of {} is 0x{:02x}, not 0x{:02x}",
                                       wrong - on_host.begin(), what, std::to_integer<int>(*wrong),
                                       std::to_integer<int>(*right))};
}

}  // namespace headrace::verify
