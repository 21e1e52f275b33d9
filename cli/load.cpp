#include <algorithm>
#include <tuple>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <headrace/headrace.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "command.hpp"
#include "output.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "test_data.hpp"
#include "transfer/access.hpp"

namespace headrace::cli {
namespace {

struct LoadArguments {
  std::string path;
  std::optional<std::uint64_t> offset;
  std::optional<std::uint64_t> size;
  bool checksum = false;
  bool raw = false;
  bool no_verify = false;

  [[nodiscard]] bool names_model() const {
    return !raw && tensors::names_model(storage::without_file_scheme(path));
  }
};

Report watch(const Transfer& transfer) {
  const auto start = base::Clock::now();
  StatusLine status;
  while (!transfer.wait_for(std::chrono::milliseconds{100})) {
    status.show(transfer.progress(), base::seconds_since(start));
  }
  return transfer.wait();
}

std::string format_source(const Report& report) {
  if (report.cached_bytes == report.stored_bytes) return "the page cache";
  if (report.cached_bytes == 0) return "storage";
  return fmt::format("the page cache for {}, storage for the rest",
                     format_share(report.cached_bytes, report.stored_bytes));
}

struct Loaded {
  Target target;
  Report report;
  std::optional<std::size_t> tensors{};  ///< For a model.
};

void print_for_people(const std::string& path, const Loaded& loaded) {
  const auto& [target, report, tensors] = loaded;
  const std::string count = tensors ? fmt::format(" in {}", format_count(*tensors, "tensor")) : "";
  fmt::print("Loaded {}{} of {} into {}\n", base::format_size(report.bytes), count,
             base::quote(path), target.description);
  if (report.bytes > 0) {
    fmt::print("  speed   {} ({})\n",
               format_speed(static_cast<double>(report.bytes) / report.seconds),
               base::format_time(report.seconds));
    if (report.stored_bytes != report.bytes) {
      fmt::print("  stored  {}\n", format_compressed(report.stored_bytes, report.bytes));
    }
    fmt::print("  from    {}\n", format_source(report));
    fmt::print("  route   {}\n", format_routes(report));
  }
  if (report.verified_bytes > 0) {
    fmt::print("  checked {} against the stored checksums\n",
               format_share(report.verified_bytes, report.bytes));
  }
  if (report.crc32c) fmt::print("  crc32c  {:08x}\n", *report.crc32c);
  print_notes(report.notes);
}

void print_for_programs(const Loaded& loaded) {
  const auto& [target, report, tensors] = loaded;
  Json document{{"bytes", report.bytes},     {"stored_bytes", report.stored_bytes},
                {"seconds", report.seconds}, {"target", to_string(target.device)},
                {"routes", report.routes},   {"cached_bytes", report.cached_bytes},
                {"notes", report.notes}};
  if (tensors) {
    document["tensors"] = *tensors;
    document["verified_bytes"] = report.verified_bytes;
  }
  if (report.crc32c) document["crc32c"] = fmt::format("{:08x}", *report.crc32c);
  print_json(document);
}

Loaded load_bytes(const File& file, const LoadArguments& arguments, const EngineArguments& shared) {
  const Target target = choose_target(shared.device);
  const std::uint64_t size = file.size();
  const std::uint64_t offset = arguments.offset.value_or(0);
  Buffer memory = allocate_within_means(
      std::min(arguments.size.value_or(size), size - std::min(offset, size)), target.device);

  Report report = watch(file.read_async(memory, offset, {.checksum = arguments.checksum}));
  if (report.bytes != memory.size()) {
    throw Error{{.code = ErrorCode::file_changed,
                 .operation = "load",
                 .path = arguments.path,
                 .cause = "the file shrank while it was being loaded",
                 .hint = "Try again when nothing is writing to it"}};
  }
  if (size <= offset) {
    report.notes.push_back(
        fmt::format("there was nothing to load: the file's size is {} bytes", size));
  }
  return {target, report};
}

/// The tensors lie back to back, in the order of their files.
Loaded load_model(const Model& model, const LoadArguments& arguments,
                  const EngineArguments& shared) {
  warn(model.warning());
  const Target target = choose_target(shared.device);
  std::vector<const TensorInfo*> tensors;
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : model.tensors()) {
    tensors.push_back(&tensor);
    bytes += tensor.bytes;
  }
  std::ranges::sort(tensors, {}, [&](const TensorInfo* tensor) {
    return std::tie(model.files()[tensor->file].native(), tensor->offset);
  });

  Buffer memory = allocate_within_means(bytes, target.device);
  std::vector<TensorRead> reads;
  std::span rest = memory.span();
  for (const TensorInfo* tensor : tensors) {
    reads.push_back({tensor->name, rest.first(tensor->bytes)});
    rest = rest.subspan(tensor->bytes);
  }
  Report report = watch(model.load_async(reads, {.verify = !arguments.no_verify}));
  if (arguments.checksum) report.crc32c = crc32c(memory);
  return {target, report, tensors.size()};
}

Model open_by_content(const LoadArguments& arguments, const Engine& engine) try {
  Model model{arguments.path, engine};
  if (!arguments.offset && !arguments.size) return model;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "load",
               .path = arguments.path,
               .cause = "it is a model, and --offset and --size count bytes",
               .hint = "Give --raw with them"}};
} catch (const Error& error) {
  throw tensors::offering_raw(error, "give --raw");
}

Loaded load_path(const LoadArguments& arguments, const EngineArguments& shared) {
  const Engine engine{shared.engine};
  if (arguments.names_model()) return load_model(Model{arguments.path, engine}, arguments, shared);
  const File file{arguments.path, Mode::read, engine};
  if (arguments.raw || !tensors::Listing{detail::Access::source(file)}.has_known_format()) {
    warn(file.warning());
    return load_bytes(file, arguments, shared);
  }
  return load_model(open_by_content(arguments, engine), arguments, shared);
}

class Load final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("load", "Load a file or a model into GPU memory, and report throughput and routes",
               "  headrace load llama/\n  headrace load data.bin --cache bypass --checksum");
    flags.required("PATH", arguments_.path, "A file, or a model's folder, here or at a URL");
    flags.toggle("--checksum", arguments_.checksum,
                 "Compute the CRC-32C of the memory that was filled");
    flags.toggle("--raw", arguments_.raw,
                 "Take the file as plain bytes, even a model or another known format");
    flags.toggle("--no-verify", arguments_.no_verify, "Do not check a model's stored checksums");
    flags.size("--offset", arguments_.offset,
               "Where to start in the file; for a model's file, with --raw");
    flags.size("--size", arguments_.size, "The most to load; of a model's file, with --raw");
    shared_.declare(flags);
  }

  void check() override {
    if ((arguments_.offset || arguments_.size) && arguments_.names_model()) {
      throw usage_error("--offset and --size count bytes, so a model's file needs --raw with them");
    }
  }

  [[nodiscard]] int run() const override {
    Loaded loaded = load_path(arguments_, shared_);
    auto& notes = loaded.report.notes;
    notes.insert(notes.begin(), loaded.target.notes.begin(), loaded.target.notes.end());
    shared_.json ? print_for_programs(loaded) : print_for_people(arguments_.path, loaded);
    return done;
  }

 private:
  LoadArguments arguments_;
  EngineArguments shared_;
};

}  // namespace

std::unique_ptr<Command> load_command() { return std::make_unique<Load>(); }

}  // namespace headrace::cli
