#include <fcntl.h>

#include <algorithm>
#include <map>
#include <mutex>

#include <fmt/core.h>

#include <headrace/module.hpp>

#include "base/text.hpp"
#include "compute/kernels/compiler.hpp"
#include "compute/kernels/function.hpp"
#include "compute/kernels/packing.hpp"
#include "storage/local/open_file.hpp"

namespace headrace {
namespace {

using namespace compute;
namespace fs = std::filesystem;

std::string read_code(const fs::path& path) {
  const storage::OpenFile file{path.native(), O_RDONLY};
  const std::uint64_t size = file.version().size;
  if (size > base::gib) throw bad_code(base::quote(path.native()) + " is larger than 1 GiB");
  std::string code(size, '\0');
  file.read_fully({0, reinterpret_cast<std::byte*>(code.data()), code.size()});
  return code;
}

/// Text without its byte order mark and its terminators.
std::string_view clean(std::string_view code) {
  const CodeFormat format = format_of(code);
  if (format == CodeFormat::cubin || format == CodeFormat::fatbin) return code;
  if (code.starts_with("\xef\xbb\xbf")) code.remove_prefix(3);
  code = code.substr(0, code.find_last_not_of('\0') + 1);
  if (code.find('\0') != std::string_view::npos) throw bad_code("it is binary, or UTF-16");
  const auto is_its_end = [&](std::string_view extension) { return code.ends_with(extension); };
  if (code.find_first_of("\n;{") == std::string_view::npos &&
      std::ranges::any_of(std::array{".cu", ".cubin", ".fatbin", ".ptx"}, is_its_end)) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "compile " + base::quote(code),
                 .cause = "that is the name of a file, not code",
                 .hint = "Use Module::from_file, or in Python a pathlib.Path"}};
  }
  return code;
}

std::string without_spaces(std::string_view name) {
  std::string text{name};
  std::erase(text, ' ');
  return text;
}

std::string listed(const std::vector<std::string>& names) {
  constexpr std::size_t most = 20;
  std::string text = names.empty() ? "none" : "";
  for (std::size_t i = 0; i < std::min(names.size(), most); ++i) {
    text += (i == 0 ? "" : ", ") + base::printable(names[i]);
  }
  return names.size() > most ? fmt::format("{} and {} more", text, names.size() - most) : text;
}

Error cannot_find(std::string_view what, std::string_view name, std::string cause,
                  std::string hint = {}) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = fmt::format("use the {} {}", what, base::quote(name)),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

const KernelEntry* entry_with(const Image& image, const std::string& symbol) {
  const auto entry = std::ranges::find(image.contents().entries, symbol, &KernelEntry::symbol);
  return entry == image.contents().entries.end() ? nullptr : &*entry;
}

}  // namespace

class Module::State {
 public:
  State(std::string_view code, const fs::path& path, const ModuleOptions& options)
      : device_{options.device.value_or(Device::cuda(0))} {
    if (options.device) static_cast<void>(cuda::compute_capability(device_));
    const auto gpu = gpu_count() > 0 ? std::optional{device_} : std::nullopt;
    if (format_of(code) != CodeFormat::source) {
      image_ = std::make_shared<const Image>(std::string{code}, read_contents(code), device_);
      if (gpu) image_->handle();  // Precompiled code may not suit the GPU, so fail early.
      return;
    }
    compiler_.emplace(std::string{code}, path, options, gpu);
    NvrtcOutput output = compiler_->compile(options.instances);
    for (std::size_t i = 0; i < options.instances.size(); ++i) {
      instances_.emplace(without_spaces(options.instances[i]), output.symbols[i]);
    }
    log_ = output.log;
    image_ = image_of(std::move(output));
  }

  [[nodiscard]] const Image& image() const noexcept { return *image_; }
  [[nodiscard]] const std::string& log() const noexcept { return log_; }

  [[nodiscard]] std::vector<std::string> kernels() const {
    std::vector<std::string> names;
    for (const KernelEntry& entry : image_->contents().entries)
      names.push_back(source_name(entry.symbol));
    std::ranges::sort(names);
    return names;
  }

  std::shared_ptr<const Function> function(const std::string& name) {
    return cached(functions_, name, [&] { return find_function(name); });
  }

  /// The variable's address, and the type of a pointer to it, with the variable's size.
  std::pair<std::byte*, Parameter> variable(const std::string& name) {
    const std::string symbol = variable_symbol(name);
    const cuda::ContextScope cuda{device_};
    CUdeviceptr address = 0;
    std::size_t size = 0;
    const CUresult result =
        cuda->module_variable(&address, &size, image_->handle(), symbol.c_str());
    if (result == CUDA_ERROR_NOT_FOUND) throw cannot_find("variable", name, "there is none");
    cuda::check(result, "find a variable");
    // Kernels on any stream may use it, and to track those streams would slow every launch.
    cuda::check(cuda->context_synchronize(), "finish the GPU's work");
    Parameter type = cached(variable_types_, symbol, [&] {
      return parse_type(compiler_ ? compiler_->type_of_address(source_name(symbol)) : "");
    });
    type.size = size;
    return {cuda::as_pointer(address), std::move(type)};
  }

 private:
  /// The lock is not held while the compiler runs. Of values that threads race to make, one is
  /// kept.
  template <typename Value, typename Make>
  Value cached(std::map<std::string, Value>& known, const std::string& key, const Make& make) {
    {
      const std::scoped_lock lock{mutex_};
      if (const auto found = known.find(key); found != known.end()) return found->second;
    }
    const Value made = make();
    const std::scoped_lock lock{mutex_};
    return known.emplace(key, made).first->second;
  }

  [[nodiscard]] std::shared_ptr<const Image> image_of(NvrtcOutput output) const {
    Contents contents = read_ptx(output.ptx);
    if (!output.cubin.empty()) contents.cubin_chips = std::exchange(contents.ptx_chips, {});
    return std::make_shared<const Image>(
        std::move(output.cubin.empty() ? output.ptx : output.cubin), std::move(contents), device_);
  }

  /// The symbol of an `extern "C"` kernel or a template lacks the types, so the compiler is asked.
  [[nodiscard]] Signature signature(const KernelEntry& entry) const {
    const std::string name = source_name(entry.symbol);
    const bool is_vague = name == entry.symbol || name.ends_with('>');
    const std::string type = is_vague && compiler_ ? compiler_->type_of_address(name) : "";
    return signature_of(entry, type.empty() ? demangle(entry.symbol) : type);
  }

  [[nodiscard]] std::vector<const KernelEntry*> entries_called(const std::string& name) const {
    const std::string wanted = without_spaces(name);
    const auto instance = instances_.find(wanted);
    if (const KernelEntry* exact =
            entry_with(*image_, instance == instances_.end() ? name : instance->second)) {
      return {exact};
    }
    std::vector<const KernelEntry*> entries;
    for (const KernelEntry& entry : image_->contents().entries) {
      const std::string known = wanted.ends_with(')')
                                    ? signature_of(entry, demangle(entry.symbol)).text
                                    : source_name(entry.symbol);
      if (without_spaces(known) == wanted) entries.push_back(&entry);
    }
    return entries;
  }

  [[nodiscard]] std::shared_ptr<const Function> find_function(const std::string& name) const {
    const std::vector<const KernelEntry*> entries = entries_called(name);
    if (entries.size() == 1) {
      return std::make_shared<const Function>(image_, entries[0]->symbol, signature(*entries[0]));
    }
    if (entries.size() > 1) {
      std::vector<std::string> texts;
      for (const KernelEntry* entry : entries) texts.push_back(signature(*entry).text);
      throw cannot_find("kernel", name, "it is overloaded", "Ask for one of " + listed(texts));
    }
    if (compiler_ && base::trim(name).ends_with('>')) return instantiate(name);
    throw cannot_find("kernel", name,
                      kernels().empty() ? "the module lists no kernels"
                                        : "the module's kernels are " + listed(kernels()),
                      compiler_ ? "Declare a kernel as __global__. If it is a template, give its "
                                  "arguments, as in 'add<float>'"
                                : "");
  }

  /// Compiles a template into a new image. That has its own copy of each variable, so the
  /// template may use none.
  [[nodiscard]] std::shared_ptr<const Function> instantiate(const std::string& name) const {
    NvrtcOutput output = compiler_->compile({name});
    const std::string symbol = output.symbols.front();
    const KernelEntry* entry = entry_with(*image_, symbol);
    const auto image = entry != nullptr ? image_ : image_of(std::move(output));
    entry = entry_with(*image, symbol);
    if (entry == nullptr) throw cannot_find("kernel", name, "it is not __global__");
    if (image != image_ && !entry->variable_used.empty()) {
      throw cannot_find("kernel", name,
                        fmt::format("it uses the variable {}, so it must be compiled with the rest",
                                    source_name(entry->variable_used)),
                        "Name it in the module's `instances`");
    }
    return std::make_shared<const Function>(image, symbol, signature(*entry));
  }

  [[nodiscard]] std::string variable_symbol(const std::string& name) const {
    std::vector<std::string> names;
    for (const std::string& symbol : image_->contents().variables) {
      if (names.emplace_back(source_name(symbol)) == name || symbol == name) return symbol;
    }
    if (image_->contents().is_compressed) return name;
    throw cannot_find("variable", name, "the module's variables are " + listed(names));
  }

  Device device_;
  std::optional<Compiler> compiler_;
  std::shared_ptr<const Image> image_;
  std::string log_;
  std::map<std::string, std::string> instances_;  // Their symbols.
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const Function>> functions_;
  std::map<std::string, Parameter> variable_types_;
};

Module::Module(std::string_view code, const fs::path& path, const ModuleOptions& options)
    : state_{std::make_shared<State>(clean(code), path, options)} {}

Module::Module(std::string_view code, const ModuleOptions& options) : Module{code, {}, options} {}

Module Module::from_file(const fs::path& path, const ModuleOptions& options) {
  return Module{read_code(path), path, options};
}

Kernel Module::kernel(std::string_view name) const {
  return Kernel{state_->function(std::string{name})};
}

std::vector<std::string> Module::kernels() const { return state_->kernels(); }

Variable Module::variable(std::string_view name) const {
  const auto [address, type] = state_->variable(std::string{name});
  return {.memory = {address, type.size}, .dtype = type.element};
}

void Module::set(std::string_view name, const Argument& value) const {
  const auto [address, type] = state_->variable(std::string{name});
  const auto default_stream = StreamView::from_native_handle(nullptr, device());
  const std::vector<std::byte> bytes = pack_variable(base::quote(name), type, value);
  copy({address, type.size}, bytes, default_stream);
  default_stream.synchronize();
}

std::string_view Module::image() const noexcept { return state_->image().code(); }

const std::string& Module::log() const noexcept { return state_->log(); }

Device Module::device() const noexcept { return state_->image().device(); }

}  // namespace headrace
