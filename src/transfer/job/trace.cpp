#include "transfer/job/trace.hpp"

#include <nvtx3/nvToolsExt.h>

namespace headrace::transfer {
namespace {

nvtxDomainHandle_t domain() noexcept {
  static auto* const handle = nvtxDomainCreateA("headrace");
  return handle;
}

nvtxRangeId_t begin(const char* name, std::uint64_t bytes) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = sizeof attributes;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  attributes.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  attributes.payload.ullValue = bytes;
  return nvtxDomainRangeStartEx(domain(), &attributes);
}

}  // namespace

TraceRange::TraceRange(const char* name, std::uint64_t bytes) noexcept : id_{begin(name, bytes)} {}

TraceRange::~TraceRange() { nvtxDomainRangeEnd(domain(), id_); }

}  // namespace headrace::transfer
