#include "c/transfers.hpp"

#include <utility>
#include <vector>

#include "c/streams.hpp"

namespace headrace::c {
namespace {

/// C's view of a report, and all that it points to.
class OwnedReport : public headrace_report {
 public:
  explicit OwnedReport(Report report) : headrace_report{}, report_{std::move(report)} {
    for (const auto& [name, moved] : report_.routes) routes_.push_back({name.c_str(), moved});
    for (const std::string& note : report_.notes) notes_.push_back(note.c_str());
    static_cast<headrace_report&>(*this) = {.bytes = report_.bytes,
                                            .seconds = report_.seconds,
                                            .cached_bytes = report_.cached_bytes,
                                            .verified_bytes = report_.verified_bytes,
                                            .routes = routes_.data(),
                                            .route_count = routes_.size(),
                                            .notes = notes_.data(),
                                            .note_count = notes_.size(),
                                            .crc32c = report_.crc32c ? &*report_.crc32c : nullptr,
                                            .target = number_of(report_.target)};
  }
  OwnedReport(const OwnedReport&) = delete;
  OwnedReport& operator=(const OwnedReport&) = delete;

 private:
  Report report_;
  std::vector<headrace_route_bytes> routes_;
  std::vector<const char*> notes_;
};

}  // namespace

TransferOptions options_from(const headrace_transfer_options* options) {
  const auto given = current(options, "options");
  constexpr std::uint64_t known_flags = HEADRACE_TRANSFER_DURABLE | HEADRACE_TRANSFER_CHECKSUM |
                                        HEADRACE_TRANSFER_ENQUEUE | HEADRACE_TRANSFER_NO_VERIFY |
                                        HEADRACE_TRANSFER_UNSAFE_CASTING;
  if ((given.flags & ~known_flags) != 0) {
    throw Refusal{"`options` sets a flag that this library does not know. Install a later one",
                  HEADRACE_ERROR_UNSUPPORTED};
  }
  TransferOptions known{.stream = view_of(given.stream),
                        .enqueue = (given.flags & HEADRACE_TRANSFER_ENQUEUE) != 0,
                        .durable = (given.flags & HEADRACE_TRANSFER_DURABLE) != 0,
                        .checksum = (given.flags & HEADRACE_TRANSFER_CHECKSUM) != 0,
                        .verify = (given.flags & HEADRACE_TRANSFER_NO_VERIFY) == 0};
  if ((given.flags & HEADRACE_TRANSFER_UNSAFE_CASTING) != 0) known.casting = Casting::unsafe;
  if (given.route != nullptr) known.route = parse_route(given.route);
  if (given.cache != nullptr) known.cache = parse_cache(given.cache);
  return known;
}

headrace_report* hand_over(Report report) { return new OwnedReport{std::move(report)}; }

}  // namespace headrace::c

using namespace headrace::c;

headrace_status headrace_report_destroy(headrace_report* report) {
  return guard([&] { delete &static_cast<OwnedReport&>(required(report, "report")); });
}

headrace_status headrace_transfer_wait(const headrace_transfer* transfer,
                                       headrace_report** report) {
  return guard(
      [&] { finish(report, [&] { return required(transfer, "transfer").transfer.wait(); }); });
}

headrace_status headrace_transfer_done(const headrace_transfer* transfer, bool* done) {
  return guard([&] {
    auto& result = output(done, "done");
    result = required(transfer, "transfer").transfer.done();
  });
}

headrace_status headrace_transfer_cancel(const headrace_transfer* transfer) {
  return guard([&] { required(transfer, "transfer").transfer.cancel(); });
}

headrace_status headrace_transfer_destroy(headrace_transfer* transfer) {
  return guard([&] { delete &required(transfer, "transfer"); });
}
