#pragma once

#include <string_view>

#include <headrace/transfer.hpp>

namespace headrace::cli {

/// One line on standard error that is redrawn in place, and gone at the end. Only on a terminal.
class StatusLine {
 public:
  StatusLine();
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine();

  void show(std::string_view text);
  void show(Progress progress, double seconds);

 private:
  bool is_terminal_;
  bool is_shown_ = false;
};

}  // namespace headrace::cli
