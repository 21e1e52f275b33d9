#include "storage/remote/curl.hpp"

#include <string>

#include <headrace/error.hpp>

#include "base/shared_library.hpp"

namespace headrace::storage::remote::curl {
namespace {

struct Loaded {
  Table table;
  std::string problem;
};

Loaded load() {
  base::SharedLibrary library{"libcurl.so.4"};
  if (!library.is_loaded()) {
    const base::SharedLibrary with_gnutls{"libcurl-gnutls.so.4"};
    if (with_gnutls.is_loaded()) library = with_gnutls;
  }
  const Table table{.global_init = library.required("curl_global_init"),
                    .easy_init = library.required("curl_easy_init"),
                    .easy_cleanup = library.required("curl_easy_cleanup"),
                    .easy_setopt = library.required("curl_easy_setopt"),
                    .easy_getinfo = library.required("curl_easy_getinfo"),
                    .easy_strerror = library.required("curl_easy_strerror"),
                    .slist_append = library.required("curl_slist_append"),
                    .slist_free_all = library.required("curl_slist_free_all"),
                    .multi_init = library.required("curl_multi_init"),
                    .multi_cleanup = library.required("curl_multi_cleanup"),
                    .multi_setopt = library.required("curl_multi_setopt"),
                    .multi_add_handle = library.required("curl_multi_add_handle"),
                    .multi_remove_handle = library.required("curl_multi_remove_handle"),
                    .multi_perform = library.required("curl_multi_perform"),
                    .multi_poll = library.required("curl_multi_poll"),
                    .multi_info_read = library.required("curl_multi_info_read")};
  if (!library.problem().empty()) return {table, library.problem()};
  constexpr long with_tls = 3;
  const Code result = table.global_init(with_tls);
  return {table, result == Code::ok ? "" : table.easy_strerror(result)};
}

}  // namespace

const Table& table() {
  // Once, under the compiler's lock, since old releases cannot start on two threads at a time.
  // Never destroyed, since workers may outlive static objects.
  static const auto* const loaded = new Loaded{load()};
  if (loaded->problem.empty()) return loaded->table;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = "load libcurl, which URLs need",
               .cause = loaded->problem,
               .hint = "Install 7.66 or later, with `sudo apt-get install libcurl4` on Debian or "
                       "Ubuntu, or `sudo dnf install libcurl` on Fedora or RHEL"}};
}

}  // namespace headrace::storage::remote::curl
