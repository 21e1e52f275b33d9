// Checks what a product is given, and sets it up.

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <headrace/matmul.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "compute/matmul/footprint.hpp"
#include "compute/matmul/spread.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "platform/limits.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/save/new_files.hpp"
#include "transfer/access.hpp"
#include "transfer/routes/choice.hpp"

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

void require_apart(const Footprint& output, const Inputs& inputs) {
  for (const StoredMatrix* input : {&inputs.a, &inputs.b}) {
    if (!output.overlaps(Footprint{*input})) continue;
    throw refusal(fmt::format("the output is also an input, {}", input->name),
                  "Give the result a place of its own");
  }
}

StoredMatrix check_output(const Matrix& out, const Inputs& inputs, const TensorInfo& product) {
  if (out.shape != product.shape) {
    throw refusal(fmt::format("the output has the shape {}, but the product {}",
                              format_shape(out.shape), format_shape(product.shape)),
                  "Give it the product's shape");
  }
  StoredMatrix result = in_memory(out, "the output");
  require_apart(Footprint{result}, inputs);
  return result;
}

void check_output(const fs::path& out, const Inputs& inputs) {
  require_apart(Footprint{out}, inputs);
  const std::string suffix = base::lower_case(out.extension().native());
  if (suffix == ".safetensors" || suffix == ".npz") {
    throw refusal(fmt::format("{} would hold a .npy file", base::quote(out.native())),
                  "Give it the suffix .npy");
  }
  require_replaceable(out);
}

/// What a device has free, less a share for everyone else.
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

double busiest(const Tally& tally) {
  const Stages& stages = tally.stages;
  return std::max({stages.read.seconds, stages.arithmetic_seconds, stages.write.seconds});
}

/// One call of `matmul`.
class Product {
 public:
  /// Makes all the checks that need no device.
  Product(const MatmulInput& a, const MatmulInput& b, const MatmulOutput& out,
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
      check_output(*path_, inputs_);
      if (product_.dtype == DType::bfloat16) widen_for_npy();
    }
    report_.shape = product_.shape;
    report_.dtype = product_.dtype;
    report_.operations = 2 * inputs_.rows * inputs_.columns * inputs_.depth;
    if (options.device && !options.devices.empty()) {
      throw refusal("both `device` and `devices` are given", "Give one of them");
    }
    if (devices_.empty()) devices_.push_back(options.device.value_or(home()));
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
    std::function<double()> link_speed;
    if (!slowest_.is_host()) link_speed = [this] { return link_speed_of(slowest_); };
    report_.limit = limit_of(stages, link_speed);
    return std::move(report_);
  }

 private:
  [[nodiscard]] Device home() const noexcept {
    for (const StoredMatrix* matrix : {&inputs_.a, &inputs_.b, &result_}) {
      if (!matrix->device.is_host()) return matrix->device;
    }
    return Device::host();
  }

  void widen_for_npy() {
    product_.dtype = DType::float32;
    product_.bytes *= 2;
    report_.notes.emplace_back("the result is float32, since .npy has no bfloat16");
  }

  [[nodiscard]] Types types_on(Device device) const {
    const DType sum = common_type_ == DType::float64 ? DType::float64 : DType::float32;
    // OpenBLAS has no half types.
    return {.factor = device.is_host() ? sum : common_type_, .sum = sum, .result = product_.dtype};
  }

  /// A result in Fortran order is the transposed product in C order. A single column is taken so
  /// too, which makes every vector a row on the left.
  [[nodiscard]] Work describe_work(Device device) const {
    const Types types = types_on(device);
    const auto factor = [&](const StoredMatrix& matrix, std::uint64_t edge, bool lies_by_depth) {
      const bool is_one_line = edge == 1 || inputs_.depth == 1;
      return Problem::Factor{.edge = edge,
                             .lies_by_depth = is_one_line ? edge != 1 : lies_by_depth,
                             .is_in_place = matrix.is_usable_in_place(device, types.factor)};
    };
    const auto& [a, b, rows, columns, depth] = inputs_;
    Work work{.problem = {.factors = {factor(a, rows, a.is_fortran_order),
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
              .factors = {&a, &b},
              .result = &result_};
    if (columns == 1 || (result_.is_fortran_order && rows > 1)) {
      std::swap(work.problem.factors[0], work.problem.factors[1]);
      std::swap(work.factors[0], work.factors[1]);
    }
    return work;
  }

  std::unique_ptr<Share> share_for(Device device, Interval band) {
    auto share = std::make_unique<Share>(describe_work(device), band, device, types_on(device),
                                         uses_tf32(device));
    Work& work = share->work();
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
    return share;
  }

  /// Gives the stages of the slowest device.
  Stages multiply() {
    const Work whole = describe_work(devices_.front());
    const std::vector<Interval> bands =
        bands_of(whole.problem.factors[side_to_cut(whole.problem)].edge, devices_.size());
    const std::optional<Cache> read_cache = cache_for_reads();
    std::vector<std::unique_ptr<Share>> shares;
    for (const Interval band : bands) {
      shares.push_back(share_for(devices_[shares.size()], band));
      Work& work = shares.back()->work();
      work.read_cache = read_cache;
      // Each device reads its own band of one factor, but all read the whole of the other.
      work.verifies.fill(options_->verify && shares.size() == 1);
      work.verifies[side_to_cut(whole.problem)] = options_->verify;
    }
    begin();
    for (const auto& share : shares) share->aim_at(result_);
    const std::vector<Tally> tallies = run_shares(shares, *engine_, options_->on_progress);
    for (const Tally& tally : tallies) {
      tensors::add_report(report_, tally.transfers);
      report_.cached_bytes += tally.transfers.cached_bytes;
      report_.read_bytes += tally.stages.read.bytes;
      report_.written_bytes += tally.stages.write.bytes;
    }
    for (const StoredMatrix* input : whole.factors) {
      if (input->checksum) report_.verified_bytes += input->checksum->verified_bytes();
    }
    report_.target = devices_.front();
    const auto slowest = std::ranges::max_element(tallies, {}, busiest);
    slowest_ = devices_[static_cast<std::size_t>(slowest - tallies.begin())];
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

  /// The engine would decide for each panel, and any panel fits.
  std::optional<Cache> cache_for_reads() {
    const EngineOptions& defaults = engine_->options();
    if (defaults.cache != Cache::automatic || defaults.route != Route::automatic) return {};
    std::uint64_t bytes = inputs_.a.is_file() ? inputs_.a.bytes : 0;
    if (inputs_.b.is_file() && inputs_.b.source->identity() != inputs_.a.source->identity()) {
      bytes += inputs_.b.bytes;
    }
    const auto available =
        platform::available_memory(detail::Access::runtime(*engine_).settings.system);
    if (!available || transfer::fits_in_cache(bytes, false, *available)) return {};
    report_.notes.push_back(
        fmt::format("the page cache was bypassed: {} would not fit, with {} of memory available",
                    base::format_size(bytes), base::format_size(*available)));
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
  return compute::matmul::Product{a, b, out, options, engine}.run();
}

}  // namespace headrace
