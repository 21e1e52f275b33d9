#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/text.hpp"

namespace headrace::diagnose {

/// What no file shows, and only the running machine can say: the driver's answers, the environment,
/// how a transfer went. As text, it travels from the child process and in a bundle.
///
///   machine, env.NAME
///   cuda.{error,problem,version,library,gpus}, cufile.{problem,version,statistics}
///   gpu.N.{name,address,major,rdma,dmabuf,memory,bar1_used,nvlinks,link_speed}
///   path.N, path.N.{file,mount,direct,alignment,untried}
///   path.N.DEVICE.{read,write}.{route,refusal,error}
///   child.{failure,log}
struct Observations {
  /// Where a bundle keeps them.
  static constexpr const char* saved_at = "/headrace/observations";

  std::map<std::string, std::string, std::less<>> values{};

  /// Skips what it cannot read, such as a last line that was cut short.
  void add_lines(std::string_view text);
  [[nodiscard]] static std::string line(std::string_view key, std::string_view value);

  /// Empty if it was not observed.
  [[nodiscard]] std::string text(std::string_view key) const;

  template <typename Integer>
  [[nodiscard]] std::optional<Integer> number(std::string_view key) const {
    return base::parse_integer<Integer>(text(key));
  }

  [[nodiscard]] std::optional<bool> flag(std::string_view key) const;
};

}  // namespace headrace::diagnose
