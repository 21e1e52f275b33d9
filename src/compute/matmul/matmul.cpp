// Checks a matmul's arguments, and divides its work among the devices. Each computes a band of the
// result from a band of one factor and all of the other, so no sums pass between them.

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <headrace/matmul.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "compute/matmul/pipeline.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "platform/limits.hpp"
#include "storage/local/page_cache.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/save/new_files.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace compute::matmul {
namespace {

namespace fs = std::filesystem;
using tensors::format_shape;

/// The inputs, which fit together.
struct Inputs {
  StoredMatrix a;
  StoredMatrix b;
  std::uint64_t rows = a.shape.size() == 2 ? a.shape[0] : 1;
  std::uint64_t columns = b.shape.size() == 2 ? b.shape[1] : 1;
  std::uint64_t depth = a.shape.back();
};

Inputs open_inputs(const MatmulInput& a, const MatmulInput& b) {
  Inputs inputs{open_input(a, "the first input"), open_input(b, "the second input")};
  if (inputs.b.shape.front() == inputs.depth) return inputs;
  throw refusal(
      fmt::format("the shapes do not match: {} is {} and {} is {}", inputs.a.name,
                  format_shape(inputs.a.shape), inputs.b.name, format_shape(inputs.b.shape)),
      "The first one's last size must equal the second one's first");
}

TensorInfo product_of(const Inputs& inputs) {
  const DType a = inputs.a.dtype;
  const DType b = inputs.b.dtype;
  const bool has_double = a == DType::float64 || b == DType::float64;
  TensorInfo product{.dtype = a == b ? a : has_double ? DType::float64 : DType::float32};
  if (inputs.a.shape.size() == 2) product.shape.push_back(inputs.rows);
  if (inputs.b.shape.size() == 2) product.shape.push_back(inputs.columns);
  const auto bits = tensors::count_bits(product.shape, bits_of(product.dtype));
  if (!bits || !tensors::count_bits({inputs.rows, inputs.columns, inputs.depth}, 2)) {
    throw refusal(fmt::format("a product of {} and {} is too large", format_shape(inputs.a.shape),
                              format_shape(inputs.b.shape)),
                  "Check the shapes", ErrorCode::out_of_range);
  }
  product.bytes = *bits / 8;
  return product;
}

StoredMatrix check_output(const Matrix& out, const Inputs& inputs, const TensorInfo& product) {
  if (out.shape != product.shape) {
    throw refusal(fmt::format("the output has the shape {}, but the product {}",
                              format_shape(out.shape), format_shape(product.shape)),
                  "Give it the product's shape");
  }
  StoredMatrix result = in_memory(out, "the output");
  for (const StoredMatrix* input : {&inputs.a, &inputs.b}) require_apart(result, *input);
  return result;
}

/// A device's free memory, less a reserve for other programs.
std::uint64_t spare_memory(Device device) {
  // An integrated GPU shares the host's memory, and its driver counts the page cache as used.
  if (device.is_host() || cuda::attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0) {
    return platform::available_memory(platform::SystemFiles{}).value_or(UINT64_MAX) / 2;
  }
  std::size_t free = 0;
  std::size_t total = 0;
  cuda::check(
      cuda::ContextScope { device } -> memory_info(&free, &total), "ask for free GPU memory");
  return free / 8 * 7;
}

std::uint64_t memory_for_tiles(Device device, std::optional<std::uint64_t> given) {
  std::uint64_t limit = given.value_or(device.is_host() ? base::gib : 4 * base::gib);
  // A limit that can afford it also covers what cuBLAS and the engine take for themselves.
  constexpr std::uint64_t ample = 256 * base::mib;
  if (!device.is_host() && limit > ample) limit = std::max(ample, limit - (64 * base::mib));
  return std::min(limit, spare_memory(device));
}

/// The factor that is cut into bands: the larger, since every device reads all of the other.
std::size_t side_to_cut(const Problem& problem) noexcept {
  return problem.factors[1].edge > problem.factors[0].edge ? 1 : 0;
}

/// Moves the start of a matrix forward. Its lines keep their stride.
void skip(StoredMatrix& matrix, std::uint64_t elements) {
  const std::uint64_t bytes = elements * (bits_of(matrix.dtype) / 8);
  matrix.offset += bytes;
  if (!matrix.memory.empty()) matrix.memory = matrix.memory.subspan(bytes);
}

/// Reduces the whole work to one band of the factor `side`.
void keep_band(DeviceWork& work, std::size_t side, Interval band) {
  Problem& problem = work.problem;
  Problem::Factor& cut = problem.factors[side];
  if (band.count == cut.edge) return;
  skip(work.factors[side], band.first * (cut.lies_by_depth ? 1 : problem.depth));
  cut.edge = band.count;
  // The schedule assumes that a matrix used in place is dense, which a band of columns is not.
  if (cut.lies_by_depth && problem.depth > 1) cut.is_in_place = false;
  if (side == 1 && problem.factors[0].edge > 1) problem.is_result_in_place = false;
}

double busiest(const DeviceReport& report) {
  const Stages& stages = report.stages;
  return std::max({stages.read.seconds, stages.arithmetic_seconds, stages.write.seconds});
}

/// One call of `matmul`.
class Matmul {
 public:
  /// Makes all the checks that need no device.
  Matmul(const MatmulInput& a, const MatmulInput& b, const MatmulOutput& out,
         const MatmulOptions& options, const Engine& engine)
      : options_{&options},
        engine_{&engine},
        devices_{options.devices},
        inputs_{open_inputs(a, b)},
        product_{product_of(inputs_)},
        common_type_{product_.dtype},
        path_{std::get_if<fs::path>(&out)} {
    if (path_ == nullptr) {
      result_ = check_output(std::get<Matrix>(out), inputs_, product_);
      product_.dtype = result_.dtype;
    } else {
      require_usable_output(*path_, inputs_.a, inputs_.b);
      widen_for_npy(product_, report_);
    }
    report_.shape = product_.shape;
    report_.dtype = product_.dtype;
    report_.operations = 2 * inputs_.rows * inputs_.columns * inputs_.depth;
    if (options.device && !options.devices.empty()) {
      throw refusal("both `device` and `devices` are given", "Give one of them");
    }
    if (devices_.empty()) devices_.push_back(options.device.value_or(device_of_arrays()));
    report_.target = slowest_ = devices_.front();
  }

  MatmulReport run() && {
    for (const Device device : devices_) {
      if (!device.is_host()) const cuda::ContextScope is_usable{device};
    }
    Stages stages = report_.operations == 0 ? fill_with_zeros() : multiply();
    if (file_) {
      const auto start = base::Clock::now();
      file_->commit();
      stages.write.seconds += base::seconds_since(start);
    }
    report_.seconds = base::seconds_since(start_);
    report_.read_seconds = stages.read.seconds;
    report_.arithmetic_seconds = stages.arithmetic_seconds;
    report_.write_seconds = stages.write.seconds;
    std::function<double()> pcie_throughput;
    if (!slowest_.is_host()) pcie_throughput = [this] { return pcie_throughput_of(slowest_); };
    report_.limit = limit_of(stages, pcie_throughput);
    return std::move(report_);
  }

 private:
  [[nodiscard]] Device device_of_arrays() const noexcept {
    for (const StoredMatrix* matrix : {&inputs_.a, &inputs_.b, &result_}) {
      if (!matrix->device.is_host()) return matrix->device;
    }
    return Device::host();
  }

  [[nodiscard]] Types types_on(Device device) const {
    const DType sum = common_type_ == DType::float64 ? DType::float64 : DType::float32;
    // OpenBLAS has no half types.
    return {.factor = device.is_host() ? sum : common_type_, .sum = sum, .result = product_.dtype};
  }

  /// A result in Fortran order is the transposed product in C order. A single column is taken so
  /// too, which makes every vector a row on the left.
  [[nodiscard]] DeviceWork describe_work(Device device) const {
    const Types types = types_on(device);
    const auto factor = [&](const StoredMatrix& matrix, std::uint64_t edge, bool lies_by_depth) {
      const bool is_one_line = edge == 1 || inputs_.depth == 1;
      return Problem::Factor{.edge = edge,
                             .lies_by_depth = is_one_line ? edge != 1 : lies_by_depth,
                             .is_in_place = matrix.is_usable_in_place(device, types.factor)};
    };
    const auto& [a, b, rows, columns, depth] = inputs_;
    DeviceWork work{
        .problem = {.factors = {factor(a, rows, a.is_fortran_order),
                                factor(b, columns, !b.is_fortran_order)},
                    .depth = depth,
                    .is_result_in_place =
                        path_ == nullptr && result_.is_usable_in_place(device, types.result),
                    .converts_sums = types.sum != types.result,
                    .factor_size = bits_of(types.factor) / 8,
                    .sum_size = bits_of(types.sum) / 8,
                    .result_size = bits_of(types.result) / 8,
                    // About a second on a small machine of either kind.
                    .most_operations = 1ULL << (device.is_host() ? 37U : 42U)},
        .factors = {a, b}};
    if (columns == 1 || (result_.is_fortran_order && rows > 1)) {
      std::swap(work.problem.factors[0], work.problem.factors[1]);
      std::swap(work.factors[0], work.factors[1]);
    }
    return work;
  }

  /// Loads the BLAS, and chooses the tiles.
  void prepare(DeviceWork& work, Device device) {
    work.processor.emplace(device, types_on(device), uses_tf32(device));
    const std::uint64_t least = least_memory(work.problem);
    if (options_->memory_limit.value_or(least) < least) {
      throw refusal(fmt::format("a memory limit of {} bytes is too small for one tile",
                                *options_->memory_limit),
                    fmt::format("Allow at least {} bytes, and far more for speed", least));
    }
    const auto sharers = static_cast<std::uint64_t>(std::ranges::count(devices_, device));
    work.tiling = choose_tiling(
        work.problem, std::max(least, memory_for_tiles(device, options_->memory_limit) / sharers));
    report_.memory_bytes += lay_out(work.problem, work.tiling).bytes();
  }

  /// Returns the stages of the slowest device.
  Stages multiply() {
    const Problem whole = describe_work(devices_.front()).problem;
    const std::size_t side = side_to_cut(whole);
    const std::uint64_t edge = whole.factors[side].edge;
    const std::uint64_t bands = std::min<std::uint64_t>(edge, devices_.size());
    const std::optional<Cache> read_cache = cache_for_reads();
    std::vector<DeviceWork> works;
    for (std::uint64_t i = 0, first = 0; i < bands; ++i) {
      DeviceWork& work = works.emplace_back(describe_work(devices_[i]));
      const Interval band{first, (edge / bands) + (i < edge % bands ? 1 : 0)};
      first = band.end();
      keep_band(work, side, band);
      prepare(work, devices_[i]);
      work.read_cache = read_cache;
      // Each device reads its own band of one factor, but all read the whole of the other.
      work.verifies.fill(options_->verify && i == 0);
      work.verifies[side] = options_->verify;
    }
    begin();
    for (StoredMatrix rest = result_; DeviceWork & work : works) {
      work.result = rest;
      skip(rest, work.problem.factors[side].edge * (side == 0 ? whole.factors[1].edge : 1));
    }
    const std::vector<DeviceReport> reports = run_pipelines(works, *engine_, options_->on_progress);
    for (const auto& [transfers, stages] : reports) {
      tensors::add_report(report_, transfers);
      report_.cached_bytes += transfers.cached_bytes;
      report_.read_bytes += stages.read.bytes;
      report_.written_bytes += stages.write.bytes;
    }
    for (const StoredMatrix* input : {&inputs_.a, &inputs_.b}) {
      if (input->checksum) report_.verified_bytes += input->checksum->verified_bytes();
    }
    report_.target = devices_.front();
    const auto slowest = std::ranges::max_element(reports, {}, busiest);
    slowest_ = devices_[static_cast<std::size_t>(slowest - reports.begin())];
    return slowest->stages;
  }

  Stages fill_with_zeros() {
    begin();
    fill(result_.memory, 0);
    return {};
  }

  bool uses_tf32(Device device) {
    if (!options_->tf32) return false;
    if (!device.is_host() && common_type_ == DType::float32) return true;
    tensors::add_report(report_, {.notes = {"TF32 was not used: it is for float32 on a GPU"}});
    return false;
  }

  /// Bypasses the page cache if the inputs do not fit in it. The engine cannot tell, since it
  /// sees one panel at a time.
  std::optional<Cache> cache_for_reads() {
    const EngineOptions& defaults = engine_->options();
    if (defaults.cache != Cache::automatic || defaults.route != Route::automatic) return {};
    std::uint64_t bytes = inputs_.a.is_file() ? inputs_.a.bytes : 0;
    if (inputs_.b.is_file() && inputs_.b.source->identity() != inputs_.a.source->identity()) {
      bytes += inputs_.b.bytes;
    }
    const auto& system = detail::Access::runtime(*engine_).settings.system;
    auto note = storage::page_cache::note_if_too_large(system, bytes, false);
    if (!note) return {};
    report_.notes.push_back(std::move(*note));
    return Cache::bypass;
  }

  /// Makes the output file, and waits for the earlier work on the caller's memory.
  void begin() {
    const std::optional<StreamView>& stream = options_->stream;
    const bool has_stream = stream && !stream->device().is_host();
    if (has_stream && cuda::is_capturing(*stream)) {
      throw refusal("the stream is capturing a graph", "Multiply before or after the capture");
    }
    if (path_ != nullptr) {
      result_ = start_npy(file_.emplace(*path_, Mode::replace, *engine_), product_);
    }
    if (has_stream) return stream->synchronize();
    for (const StoredMatrix* matrix : {&inputs_.a, &inputs_.b, &result_}) {
      cuda::default_stream(matrix->user).synchronize();
    }
  }

  base::Clock::time_point start_ = base::Clock::now();
  const MatmulOptions* options_;
  const Engine* engine_;
  std::vector<Device> devices_;
  Device slowest_;
  Inputs inputs_;
  TensorInfo product_;
  DType common_type_;
  const fs::path* path_;  // Null unless the output is a file.
  std::optional<File> file_;
  StoredMatrix result_;
  MatmulReport report_;
};

}  // namespace
}  // namespace compute::matmul

TensorInfo describe_product(const MatmulInput& a, const MatmulInput& b) {
  return compute::matmul::product_of(compute::matmul::open_inputs(a, b));
}

MatmulReport matmul(const MatmulInput& a, const MatmulInput& b, const MatmulOutput& out,
                    const MatmulOptions& options, const Engine& engine) {
  return compute::matmul::Matmul{a, b, out, options, engine}.run();
}

}  // namespace headrace
