// `headrace convert`: its flags and its report.

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "command.hpp"
#include "convert/conversion.hpp"
#include "output.hpp"
#include "tensors/dtype_table.hpp"

namespace headrace::cli::convert {
namespace {

void print_summary(const Summary& summary) {
  fmt::print("Wrote {} in {} and {} to {}\n", base::format_size(summary.bytes),
             format_count(summary.tensors, "tensor"), format_count(summary.weight_files, "file"),
             base::quote(summary.output.native()));
  const bool is_compressed = summary.compression == Compression::compress;
  if (is_compressed) {
    fmt::print("  stored  {}\n", format_compressed(summary.stored_bytes, summary.bytes));
  }
  fmt::print("  speed   {} ({})\n",
             format_speed(static_cast<double>(summary.bytes) / summary.seconds),
             base::format_time(summary.seconds));
  if (!summary.copied.empty()) {
    fmt::print("  copied  {}\n", format_count(summary.copied.size(), "other file"));
  }
  for (const std::string& path : summary.skipped)
    fmt::print("  skipped {}\n", base::printable(path));
  if (summary.is_byte_for_byte) {
    fmt::print("  checked {} byte for byte\n", is_compressed
                                                   ? "that --decompress restores the input"
                                                   : "that this is what the input holds,");
  }
  print_notes(summary.notes);
}

void print_summary_as_json(const Summary& summary) {
  print_json({{"bytes", summary.bytes},
              {"stored_bytes", summary.stored_bytes},
              {"seconds", summary.seconds},
              {"tensors", summary.tensors},
              {"weight_files", summary.weight_files},
              {"copied", summary.copied},
              {"skipped", summary.skipped},
              {"byte_for_byte", summary.is_byte_for_byte},
              {"notes", summary.notes}});
}

class Convert final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("convert", "Rewrite a model as safetensors or .hrz: compressed, resharded or cast",
               "  headrace convert llama/ llama-bf16/ --dtype bfloat16 --max-shard-size 5GB\n"
               "  headrace convert last.ckpt weights.safetensors --prefix state_dict\n"
               "  headrace convert llama/ llama-small/ --compress");
    flags.details =
        "From a folder, here or on the Hub, the models in subfolders are converted too, and all\n"
        "other files are copied, except other weights, .git and .cache. Links are followed.\n"
        "OUT changes in one step or not at all. In a folder that has files, only the weights are\n"
        "replaced, and it must hold the other files already. The input is never replaced.\n"
        "With no other flag, --compress and --decompress change each safetensors or .hrz file by\n"
        "itself, and copy all else of a local folder, so that each undoes the other byte for "
        "byte.\n"
        "Their result is read back and compared with the input, which is thus read twice.\n";
    flags.required("IN", input_, "A model's file or folder, a diffusers pipeline, or a URL");
    flags.required("OUT", output_, "A folder, or a .safetensors or .hrz file");
    flags.toggle("--compress", compresses_, "Write .hrz files, which are smaller and lose nothing");
    flags.toggle("--decompress", decompresses_,
                 "Restore the safetensors files that .hrz files hold");
    flags.option("--dtype", "TYPE",
                 "Cast the floats, or for an integer type the integers. An overflow is an error",
                 [this](const std::string& name) { changes_.dtype = parse_dtype(name); });
    flags.size("--max-shard-size", changes_.max_shard_size,
               "The most bytes of tensors in one file (default: no limit)");
    flags.option("--prefix", "KEY", "Take only the tensors below this key, and strip it",
                 [this](const std::string& key) { changes_.prefix = key; });
    flags.json(json_);
  }

  void check() override {
    if (compresses_ && decompresses_)
      throw usage_error("give --compress or --decompress, not both");
    if (changes_.max_shard_size == 0U) throw usage_error("--max-shard-size must be more than 0");
    if (changes_.dtype && tensors::family_of(*changes_.dtype) == tensors::Family::none) {
      throw usage_error(
          fmt::format("--dtype cannot cast a model to {}", to_string(*changes_.dtype)));
    }
  }

  [[nodiscard]] int run() const override {
    const Summary summary = convert(input_, output_, changes_,
                                    compresses_     ? Compression::compress
                                    : decompresses_ ? Compression::decompress
                                                    : Compression::none);
    json_ ? print_summary_as_json(summary) : print_summary(summary);
    return done;
  }

 private:
  std::string input_;
  std::string output_;
  Changes changes_;
  bool compresses_ = false;
  bool decompresses_ = false;
  bool json_ = false;
};

}  // namespace
}  // namespace headrace::cli::convert

std::unique_ptr<headrace::cli::Command> headrace::cli::convert_command() {
  return std::make_unique<convert::Convert>();
}
