#include "doctor/bundle/archive.hpp"

#include <zlib.h>

#include <memory>
#include <new>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/system_error.hpp"

namespace headrace::diagnose {
namespace {

constexpr std::size_t block = 512;
constexpr std::size_t longest_name = 100;

/// One POSIX tar header, and the content behind it.
std::string member(char type, std::string_view name, std::string_view content,
                   std::string_view target = {}) {
  std::string bytes(block, '\0');
  const auto put = [&](std::size_t offset, std::string_view text) {
    text.copy(&bytes[offset], longest_name);
  };
  put(0, name);
  put(100, type == '0' ? "0000644" : "0000755");
  put(108, "0000000");  // The owner,
  put(116, "0000000");  // and the group.
  put(124, fmt::format("{:011o}", content.size()));
  put(136, "00000000000");  // The time.
  put(148, "        ");     // The checksum counts as spaces in itself.
  bytes[156] = type;
  put(157, target);
  put(257, "ustar");
  put(263, "00");
  unsigned checksum = 0;
  for (const char byte : bytes) checksum += static_cast<unsigned char>(byte);
  put(148, fmt::format("{:06o}{}", checksum, '\0'));
  bytes += content;
  bytes.resize(base::align_up(bytes.size(), block));
  return bytes;
}

/// A pax record for a name that the header cannot hold. It starts with its own length.
std::string long_name(std::string_view key, std::string_view name) {
  if (name.size() < longest_name) return "";
  const std::string rest = fmt::format(" {}={}\n", key, name);
  const std::size_t guess = rest.size() + std::to_string(rest.size()).size();
  return std::to_string(rest.size() + std::to_string(guess).size()) + rest;
}

std::string gzip(std::string plain) {
  constexpr int window_with_gzip_header = 15 + 16;
  constexpr int memory_level = 8;
  z_stream stream{};
  if (deflateInit2(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, window_with_gzip_header,
                   memory_level, Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc{};
  }
  std::string packed(::deflateBound(&stream, plain.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(plain.data());
  stream.avail_in = static_cast<uInt>(plain.size());
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = static_cast<uInt>(packed.size());
  ::deflate(&stream, Z_FINISH);  // With that much room, one call always finishes.
  packed.resize(stream.total_out);
  ::deflateEnd(&stream);
  return packed;
}

}  // namespace

std::string make_archive(const Snapshot& tree, std::string_view folder) {
  std::string tar;
  for (const auto& [path, entry] : tree) {
    const std::string name = fmt::format("{}{}", folder, path);
    const bool is_link = entry.kind == Entry::Kind::link;
    const std::string records =
        long_name("path", name) + (is_link ? long_name("linkpath", entry.content) : "");
    if (!records.empty()) tar += member('x', "pax", records);
    tar += is_link ? member('2', name, "", entry.content)
                   : member(entry.kind == Entry::Kind::file ? '0' : '5', name, entry.content);
  }
  tar.append(2 * block, '\0');
  return gzip(std::move(tar));
}

bool is_archive_of(const std::string& path, std::string_view folder) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file{::gzopen(path.c_str(), "rbe"), ::gzclose};
  if (!file) throw base::system_error(errno, "open", path);
  std::string header(block, '\0');
  ::gzread(file.get(), header.data(), block);
  // zlib also reads a file that is not compressed, which it calls direct.
  return ::gzdirect(file.get()) == 0 && header.starts_with(fmt::format("{}/", folder));
}

}  // namespace headrace::diagnose
