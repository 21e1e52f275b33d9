#include <string>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <headrace/matmul.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "command.hpp"
#include "output.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::cli {
namespace {

double per_second(std::uint64_t count, double seconds) {
  return seconds > 0 ? static_cast<double>(count) / seconds : 0;
}

std::string format_arithmetic(std::uint64_t operations, double seconds) {
  const double speed = per_second(operations, seconds);
  return speed >= 1e12 ? fmt::format("{:.1f} TFLOP/s", speed / 1e12)
                       : fmt::format("{:.1f} GFLOP/s", speed / 1e9);
}

void print_flow(const char* name, std::uint64_t bytes, double seconds) {
  fmt::print("  {:<7} {} in {} ({})\n", name, base::format_size(bytes), base::format_time(seconds),
             format_speed(per_second(bytes, seconds)));
}

void print_for_people(const MatmulReport& report, const Target& target, const std::string& path) {
  fmt::print("Multiplied into {}, {} of {}, on {}\n", base::quote(path),
             tensors::format_shape(report.shape), to_string(report.dtype),
             target.device.is_host() ? "the host" : target.description);
  fmt::print("  speed   {} ({})\n", format_arithmetic(report.operations, report.seconds),
             base::format_time(report.seconds));
  fmt::print("  limit   {}\n", to_string(report.limit));
  print_flow("read", report.read_bytes, report.read_seconds);
  fmt::print("  compute {} ({})\n", base::format_time(report.arithmetic_seconds),
             format_arithmetic(report.operations, report.arithmetic_seconds));
  print_flow("write", report.written_bytes, report.write_seconds);
  if (report.verified_bytes > 0) {
    fmt::print("  checked {} against the stored checksums\n",
               base::format_size(report.verified_bytes));
  }
  fmt::print("  memory  {}\n", base::format_size(report.memory_bytes));
  print_notes(report.notes);
}

void print_for_programs(const MatmulReport& report) {
  print_json({{"shape", report.shape},
              {"dtype", to_string(report.dtype)},
              {"seconds", report.seconds},
              {"target", to_string(report.target)},
              {"limit", to_string(report.limit)},
              {"operations", report.operations},
              {"bytes", report.bytes},
              {"stored_bytes", report.stored_bytes},
              {"read_bytes", report.read_bytes},
              {"written_bytes", report.written_bytes},
              {"cached_bytes", report.cached_bytes},
              {"verified_bytes", report.verified_bytes},
              {"read_seconds", report.read_seconds},
              {"arithmetic_seconds", report.arithmetic_seconds},
              {"write_seconds", report.write_seconds},
              {"memory_bytes", report.memory_bytes},
              {"routes", report.routes},
              {"notes", report.notes}});
}

class Matmul final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("matmul", "Multiply two .npy matrices, which may be larger than GPU memory",
               "  headrace matmul a.npy b.npy -o c.npy\n"
               "  headrace matmul a.npy x.npy -o y.npy --memory-limit 2GiB");
    flags.required("A", a_, "The .npy file of the left matrix or vector");
    flags.required("B", b_, "The .npy file of the right matrix or vector");
    flags.required("-o,--output", out_, "The .npy file for the result; replaced if it exists");
    flags.size("--memory-limit", options_.memory_limit,
               "The most memory to use (default: 4GiB on a GPU, 1GiB on the host)");
    flags.toggle("--tf32", options_.tf32,
                 "Use TF32 tensor cores, which are faster but round float32 inputs to 11 bits");
    flags.toggle("--no-verify", no_verify_, "Do not check the inputs' stored checksums");
    shared_.declare(flags);
  }

  [[nodiscard]] int run() const override {
    const Target target = choose_target(shared_.device, "the CPU did the matmul");
    MatmulReport report = multiply(target.device);
    report.notes.insert(report.notes.begin(), target.notes.begin(), target.notes.end());
    shared_.json ? print_for_programs(report) : print_for_people(report, target, out_);
    return done;
  }

 private:
  [[nodiscard]] MatmulReport multiply(Device device) const {
    StatusLine status;
    MatmulOptions options = options_;
    options.device = device;
    options.verify = !no_verify_;
    options.on_progress = [&](double share) {
      status.show(fmt::format("{}% multiplied", static_cast<int>(100 * share)));
    };
    return matmul(a_, b_, out_, options, Engine{shared_.engine});
  }

  std::string a_;
  std::string b_;
  std::string out_;
  MatmulOptions options_;
  bool no_verify_ = false;
  EngineArguments shared_;
};

}  // namespace

std::unique_ptr<Command> matmul_command() { return std::make_unique<Matmul>(); }

}  // namespace headrace::cli
