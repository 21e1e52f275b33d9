#pragma once

#include <cstddef>

// The part of libcurl's binary interface that is used, which has been stable since libcurl.so.4.
// Declared here, it lets Headrace build where libcurl's headers are missing.
namespace headrace::storage::remote::curl {

struct Easy;
struct Multi;
struct List;

enum class Option : int {
  http_version = 84,
  buffer_size = 98,
  no_signal = 99,
  path_as_is = 234,
  suppress_connect_headers = 265,
  write_data = 10'001,
  url = 10'002,
  error_buffer = 10'010,
  user_agent = 10'018,
  headers = 10'023,
  header_data = 10'029,
  ca_file = 10'065,
  write_function = 20'011,
  header_function = 20'079,
  socket_option_function = 20'148,
};

enum class MultiOption : int { max_connections = 6 };

enum class Info : int { redirect_url = 0x10'001f, status = 0x20'0002, system_error = 0x20'0019 };

enum class Code : int {
  ok = 0,
  bad_url = 3,
  no_such_host = 6,
  cut_short = 18,
  bad_certificate = 60,
  bad_ca_file = 77,
};

inline constexpr long http_1_1 = 2;
inline constexpr std::size_t error_size = 256;

struct Message {
  int kind;
  Easy* easy;
  union {
    void* other;
    Code result;
  };
};

struct Table {
  Code (*global_init)(long) = nullptr;
  Easy* (*easy_init)() = nullptr;
  void (*easy_cleanup)(Easy*) = nullptr;
  Code (*easy_setopt)(Easy*, Option, ...) = nullptr;
  Code (*easy_getinfo)(Easy*, Info, ...) = nullptr;
  const char* (*easy_strerror)(Code) = nullptr;
  List* (*slist_append)(List*, const char*) = nullptr;
  void (*slist_free_all)(List*) = nullptr;
  Multi* (*multi_init)() = nullptr;
  int (*multi_cleanup)(Multi*) = nullptr;
  int (*multi_setopt)(Multi*, MultiOption, ...) = nullptr;
  int (*multi_add_handle)(Multi*, Easy*) = nullptr;
  int (*multi_remove_handle)(Multi*, Easy*) = nullptr;
  int (*multi_perform)(Multi*, int*) = nullptr;
  int (*multi_poll)(Multi*, void*, unsigned, int, int*) = nullptr;
  const Message* (*multi_info_read)(Multi*, int*) = nullptr;
};

/// Loads the library on first use. Throws `unsupported` if it is missing.
[[nodiscard]] const Table& table();

}  // namespace headrace::storage::remote::curl
