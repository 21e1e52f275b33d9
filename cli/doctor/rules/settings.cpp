// cufile.json, and the variables that override it.

#include <algorithm>

#include "base/size.hpp"
#include "doctor/rules/rules.hpp"

namespace headrace::cli::doctor {
namespace {

/// By section, as of cuFile 1.20.
std::string_view known_keys(std::string_view section) {
  if (section.empty()) {
    return " logging profile execution properties fs block denylist blacklist miscellaneous "
           "sparse ";
  }
  if (section == "logging") return " dir level max_file_size_mb ";
  if (section == "profile") return " nvtx cufile_stats io_batchsize ";
  if (section == "denylist" || section == "blacklist") {
    return " drivers devices mounts filesystems fsids ";
  }
  if (section == "block") return " nvme nvmeof raid raid1 raid10 ";
  if (section.starts_with("block.")) return " use_pci_p2pdma ";
  if (section == "fs") return " generic lustre beegfs scatefs nfs gpfs weka virtiofs panfs ";
  if (section == "fs.generic") return " posix_unaligned_writes ";
  if (section == "execution") {
    return " max_io_queue_depth max_io_threads parallel_io min_io_threshold_size_kb "
           "max_request_parallelism ";
  }
  if (section != "properties") return "";
  return " allow_compat_mode force_compat_mode use_pci_p2pdma max_direct_io_size_kb io_batchsize "
         "max_device_cache_size_kb per_buffer_cache_size_kb max_device_pinned_mem_size_kb "
         "posix_pool_slab_size_kb posix_pool_slab_count gpu_bounce_buffer_slab_config io_priority "
         "use_poll_mode poll_mode_max_size_kb max_batch_io_timeout_msecs max_batch_io_size "
         "allow_system_memory force_odirect_mode prefer_iouring posix_io_mode gds_fallback_io "
         "gds_rdma_write_support gpu_bounce_buffer_slab_count gpu_bounce_buffer_slab_size_kb "
         "gpu_bounce_buffer_mode vanilla_posix_io_mode allow_rdma_token_reset "
         "compat_odirect_unaligned_read_split compat_odirect_unaligned_read_split_min_size_kb ";
}

void check_keys(const CuFileSettings& settings, Findings& advice) {
  constexpr std::size_t most_named = 10;
  Names unknown;
  for (const auto& [key, value] : settings.values) {
    const std::size_t dot = key.rfind('.');
    const std::string name = dot == std::string::npos ? key : key.substr(dot + 1);
    const std::string_view known = known_keys(dot == std::string::npos ? "" : key.substr(0, dot));
    if (known.empty() || contains(known, " " + name + " ") || name.starts_with("rdma_")) continue;
    if (unknown.size() < most_named) unknown.push_back(fmt::format("line {}: {}", value.line, key));
  }
  if (unknown.empty()) return;
  advice.push_back(Check{"settings-keys"}.warn(
      "cufile.json has keys that cuFile 1.20 does not know, and so ignores",
      fmt::format("{} {}", settings.path, join(unknown, "; ")), fixes::edit_settings(settings)));
}

void check_denylist(const CuFileSettings& settings, const Place& place, Findings& required) {
  if (!place.mount) return;
  Names devices{place.mount->source};
  if (place.volume) {
    for (const Drive& drive : place.volume->drives) devices.push_back("/dev/" + drive.name);
  }
  const std::array<std::pair<const char*, Names>, 4> lists{{{"mounts", {place.mount->point}},
                                                            {"filesystems", {place.mount->type}},
                                                            {"drivers", {storage_driver(place)}},
                                                            {"devices", devices}}};
  for (const char* section : {"denylist", "blacklist"}) {
    for (const auto& [list, names] : lists) {
      const std::string key = fmt::format("{}.{}", section, list);
      const Names denied = settings.items(key);
      if (std::ranges::find_first_of(denied, names) == denied.end()) continue;
      return required.push_back(Check{"denylist", place.path}.fail(
          "cufile.json denies GDS for this path", settings.cite(key),
          fixes::edit_settings(settings, fmt::format("Take it out of {}.", key))));
    }
  }
}

std::optional<std::uint64_t> number(const CuFileSettings& settings, std::string_view key) {
  return base::parse_integer<std::uint64_t>(join(settings.items(key), " "));
}

void check_limits(const CuFileSettings& settings, const Place& place, Findings& advice) {
  const auto warn = [&](const char* id, const char* summary, const std::string& key) {
    advice.push_back(Check{id}.warn(summary, settings.cite(key), fixes::edit_settings(settings)));
  };
  const auto is_below = [&](const char* key, std::uint64_t least) {
    return number(settings, key).value_or(least) < least;
  };
  if (const char* key = "properties.max_device_pinned_mem_size_kb"; is_below(key, base::mib)) {
    warn("pinned-limit", "cuFile may pin less than 1 GiB, so large registrations fail", key);
  }
  if (const char* key = "properties.max_direct_io_size_kb"; is_below(key, 1024)) {
    warn("io-size", "Transfers are cut into pieces of under 1 MiB", key);
  }
  if (const char* key = "properties.max_device_cache_size_kb"; is_below(key, 16384)) {
    warn("device-cache", "cuFile has under 16 MiB for memory that is not registered", key);
  }
  if (const char* key = "properties.io_batchsize"; is_below(key, 128)) {
    warn("batch-size", "Batches are smaller than the default of 128, so full ones fail", key);
  }
  if (const char* key = "fs.generic.posix_unaligned_writes"; settings.is_on(key)) {
    advice.push_back(Check{"unaligned-writes"}.ok(
        "Unaligned writes go through host memory, as Headrace's do anyway", settings.cite(key)));
  }
  if (!place.mount) return;
  const std::string key = fmt::format("fs.{}.posix_gds_min_kb", place.mount->type);
  if (number(settings, key) >= 1024U) {
    warn("small-transfers", "Transfers of 1 MiB still go through host memory", key);
  }
}

}  // namespace

Finding check_settings_file(const Facts& facts) {
  const Check check{"settings"};
  const CuFileSettings& settings = facts.cufile.settings;
  if (facts.variable("CUFILE_FORCE_COMPAT_MODE") == "true") {
    return check.fail("Compat mode is forced", "CUFILE_FORCE_COMPAT_MODE is true",
                      "unset CUFILE_FORCE_COMPAT_MODE");
  }
  if (!settings.problem.empty()) {
    return check.fail("cufile.json cannot be parsed",
                      fmt::format("{} {}", settings.path, settings.problem),
                      fixes::edit_settings(settings));
  }
  constexpr const char* force = "properties.force_compat_mode";
  if (settings.is_on(force) && facts.variable("CUFILE_FORCE_COMPAT_MODE") != "false") {
    return check.fail("Compat mode is forced", settings.cite(force),
                      fixes::edit_settings(settings, fmt::format("Set {} to false.", force)));
  }
  if (settings.text) return check.ok("Compat mode is not forced", settings.cite(force));
  const std::string evidence = settings.path + " is missing or unreadable";
  if (facts.variable("CUFILE_ENV_PATH_JSON").empty()) {
    return check.ok("cuFile runs on its defaults", evidence);
  }
  return check.warn("CUFILE_ENV_PATH_JSON names no file", evidence, "unset CUFILE_ENV_PATH_JSON");
}

void check_fallback(const Facts& facts, Findings& advice) {
  const Check check{"compat-mode"};
  const CuFileSettings& settings = facts.cufile.settings;
  constexpr const char* summary =
      "Compat mode is forbidden, so other programs that use cuFile fail where there is no GDS";
  constexpr const char* key = "properties.allow_compat_mode";
  const std::string variable = facts.variable("CUFILE_ALLOW_COMPAT_MODE");
  if (variable == "false") {
    advice.push_back(
        check.warn(summary, "CUFILE_ALLOW_COMPAT_MODE is false", "unset CUFILE_ALLOW_COMPAT_MODE"));
  } else if (variable.empty() && has(settings.items(key), "false")) {
    advice.push_back(
        check.warn(summary, settings.cite(key),
                   fixes::edit_settings(settings, fmt::format("Set {} to true.", key))));
  }
}

void check_settings(const Facts& facts, const Place& place, GroupedFindings& groups) {
  const CuFileSettings& settings = facts.cufile.settings;
  check_denylist(settings, place, groups.required);
  check_keys(settings, groups.advice);
  check_limits(settings, place, groups.advice);
}

void check_forced_route(const Facts& facts, Findings& advice) {
  if (const std::string route = facts.variable("HEADRACE_ROUTE");
      !is_one_of(route, {"", "auto", "gds"})) {
    advice.push_back(Check{"forced-route"}.warn(
        "Programs started from this shell take a forced route, even where GDS works",
        "HEADRACE_ROUTE is " + route, "unset HEADRACE_ROUTE"));
  }
}

}  // namespace headrace::cli::doctor
