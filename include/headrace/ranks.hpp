#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/export.hpp>
#include <headrace/matmul.hpp>
#include <headrace/model.hpp>
#include <headrace/save.hpp>

// Work that several processes do together. Every rank makes the same calls in the same order, each
// from one thread. If a call fails on one rank it throws on all, and they can go on to the next.
// The others get the same code, or `cancelled` if what was thrown is not an `Error`.
//
// If ranks make different calls, all are refused. If a rank dies, the transport decides: mpirun
// ends the job. A save then leaves the previous model whole, unless it had committed.
namespace headrace {

/// The way between the ranks. `<headrace/mpi.hpp>` has one, and a program may bring its own.
/// What its members throw passes to the caller on that rank alone.
class HEADRACE_API Ranks {
 public:
  Ranks() = default;
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  [[nodiscard]] virtual std::size_t rank() const = 0;
  [[nodiscard]] virtual std::size_t size() const = 0;

  /// Whose memory `share` takes.
  [[nodiscard]] virtual Device device() const = 0;

  /// Every rank's message, in the order of the ranks.
  [[nodiscard]] virtual std::vector<std::string> all_gather(std::string_view message) = 0;

  /// `memory` is one part for each rank, in order, of these sizes. Each rank has filled its own,
  /// and on return has them all.
  virtual void share(std::span<std::byte> memory, std::span<const std::uint64_t> sizes) = 0;
};

/// Opens a model on every rank. All get the same save of it, even while another replaces it.
/// Ranks may have copies under different paths. Copies are refused if their headers or checksums
/// differ, or without checksums, if samples of eight tensors do.
[[nodiscard]] HEADRACE_API Model open_model(Ranks& ranks, const std::filesystem::path& path,
                                            const Engine& engine = default_engine());

/// This rank's part of a tensor that is split along `axis`, which may count from the end. As in
/// `torch.chunk`, the parts are equal but for the last ones, which may be shorter or empty.
/// A packed type is split between bytes.
[[nodiscard]] HEADRACE_API Slice slice_for(const Ranks& ranks, const TensorInfo& tensor, int axis);

/// As in `TransferOptions`.
struct RankLoadOptions {
  std::optional<StreamView> stream{};
  std::optional<Route> route{};
  std::optional<Cache> cache{};
  bool verify = true;
  Casting casting = Casting::checked;
};

/// Takes a model from `open_model`. Each rank names what it wants, into memory that is all on one
/// GPU or all on the host. What all ranks ask for alike is read by one of them, and shared while
/// the next part is read. The rest, such as its own slices and reads with strides, each rank reads
/// itself. Bytes from other ranks have the route "ranks", and count in their reader's
/// `verified_bytes`.
///
/// Sharing takes two buffers of up to 64 MiB, beyond `staging_limit`. `Cache::automatic` decides
/// for 64 MiB at a time, so give `Cache::bypass` to keep a model out of the page cache.
// NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
HEADRACE_API Report load(Ranks& ranks, const Model& model, std::span<const TensorRead> reads,
                         const RankLoadOptions& options = {});

/// For tensors of which a rank has only a part: the axis along which the parts join.
using SplitAxes = std::map<std::string, int, std::less<>>;

/// Saves the tensors of all ranks as one ordinary model, atomically and durably, in a folder that
/// all of them see. Each rank writes shards of its own, and its report is of those.
///
/// A tensor that several ranks give is stored once, and must be the same on all of them, unless it
/// is in `split`: then its parts are joined in the order of the ranks, in the host memory of the
/// one that writes it. The parts may have any lengths. The metadata is rank 0's.
// NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
HEADRACE_API Report save(Ranks& ranks, const std::filesystem::path& folder,
                         std::span<const TensorWrite> tensors, const SplitAxes& split = {},
                         const SaveOptions& options = {}, const Engine& engine = default_engine());

/// Computes `out = a @ b` into a `.npy` file that all ranks see. Each rank computes some rows, and
/// its report is of those. Panels of `b` are read by all together, and shared during the arithmetic
/// on the one before. All else is as in the `matmul` of one process.
///
/// If a rank's rows of `a` fit in half of the smallest `memory_limit`, each input is read once in
/// total. Otherwise `b` is read once for each band of rows. The report's `limit` is `link` if
/// sharing took longest. Ranks may have copies of the inputs, which are refused if their shapes,
/// their types or samples of their bytes differ.
// NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
HEADRACE_API MatmulReport matmul(Ranks& ranks, const std::filesystem::path& a,
                                 const std::filesystem::path& b, const std::filesystem::path& out,
                                 const MatmulOptions& options = {},
                                 const Engine& engine = default_engine());

}  // namespace headrace
