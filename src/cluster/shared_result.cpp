#include "cluster/shared_result.hpp"

#include <fcntl.h>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "storage/local/path.hpp"
#include "tensors/formats/npy.hpp"
#include "transfer/access.hpp"

namespace headrace::cluster {
namespace {

namespace fs = std::filesystem;
using compute::matmul::refusal;
using compute::matmul::StoredMatrix;

fs::path beside(const fs::path& path, const fs::path& name) {
  return fs::absolute(path).parent_path() / name;
}

void sync(const File& file) { detail::Access::source(file)->local()->writer().sync(); }

/// NFS widens a write to its whole page, and so would undo what a rank on another machine wrote at
/// the border, unless the writer has locked a part of the file. The lock ends with the descriptor.
void lock(const File& file, storage::Range range) {
  const storage::OpenFile& open = detail::Access::source(file)->local()->file();
  if (range.length == 0) return;
  struct flock part{};
  part.l_type = F_WRLCK;
  part.l_whence = SEEK_SET;
  part.l_start = static_cast<off_t>(range.offset);
  part.l_len = static_cast<off_t>(range.length);
  // Lustre may be mounted without locks, and keeps its caches coherent by itself.
  if (::fcntl(open.buffered().get(), F_OFD_SETLK, &part) != 0 && errno == ENOLCK) {
    throw base::system_error(errno, "lock", file.path().native());
  }
}

}  // namespace

void SharedResult::create(const TensorInfo& product, const Engine& engine) {
  const std::string suffix = base::lower_case(storage::path_to_write(*path_).extension().native());
  if (!path_->has_filename() || suffix == ".safetensors" || suffix == ".npz") {
    throw refusal(fmt::format("{} is no name for a .npy file", base::quote(path_->native())),
                  "Give it the suffix .npy");
  }
  file_.emplace(*path_, Mode::replace, engine);
  std::ignore = compute::matmul::start_npy(*file_, product);
  sync(*file_);  // Or other machines might not see its size.
}

StoredMatrix SharedResult::open(const TensorInfo& product, storage::Range own,
                                const Engine& engine) {
  const auto names = agreement_->meet([&](Message& message) {
    if (!agreement_->is_leader()) return;
    create(product, engine);
    message.add(detail::Access::source(*file_)->local()->temporary_name().filename().native());
  });
  StoredMatrix result{.dtype = product.dtype, .shape = product.shape, .bytes = product.bytes};
  agreement_->attempt([&] {
    const fs::path hidden = beside(storage::path_to_write(*path_), Fields{names.front()}.text());
    if (std::error_code ignored; !fs::exists(hidden, ignored)) {
      throw refusal(
          fmt::format("{} is not in the folder that rank 0 sees", base::quote(path_->native())),
          "Give all ranks one output, on a file system that they share");
    }
    if (!file_) file_.emplace(hidden, Mode::update, engine);
    result.source = detail::Access::source(*file_);
    result.offset = tensors::npy::header_for(product, path_->native()).size();
    lock(*file_, {result.offset + own.offset, own.length});
  });
  agreement_->meet();
  return result;
}

void SharedResult::commit() {
  agreement_->attempt([&] { sync(*file_); });
  agreement_->meet();
  agreement_->attempt([&] {
    if (agreement_->is_leader()) file_->commit();
  });
  agreement_->meet();
}

}  // namespace headrace::cluster
