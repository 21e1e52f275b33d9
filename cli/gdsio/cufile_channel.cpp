// -x 0 and 5 to 7: cuFile's blocking, stream and batch calls. Unlike the engine, these never finish
// a request by another call than the one that is being measured.

#include <fcntl.h>

#include <algorithm>
#include <deque>
#include <map>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "cuda/context.hpp"
#include "cuda/cufile.hpp"
#include "cuda/ordering.hpp"
#include "gdsio/channel.hpp"

namespace headrace::cli::gdsio {
namespace {

class CuFileChannel : public BufferChannel {
 public:
  explicit CuFileChannel(ChannelSetup given) : BufferChannel{std::move(given)} {
    const int flags = settings().uses_o_direct() ? O_DIRECT : 0;
    for (std::size_t i = 0; i < setup().files.size(); ++i) {
      const storage::OpenFile* const file = setup().files[i];
      if (!handles_.contains(file)) {
        base::Descriptor own = file->reopen(flags);
        if (!own) throw base::system_error(errno, "open", file->path());
        handles_.try_emplace(file, device(), std::move(own), file->path());
      }
      if (!settings().skips_registration) registrations_.emplace_back(device(), slot(i));
    }
  }

 protected:
  [[nodiscard]] Device device() const noexcept { return setup().device; }
  [[nodiscard]] const cuda::CuFileTable& api() const noexcept { return *api_; }
  [[nodiscard]] CUfileHandle_t handle_of(const Io& io) const {
    return handles_.at(&file_of(io)).native();
  }

  /// `result` is a count, a negated errno or a negated cuFile code.
  void require_whole(const Io& io, ssize_t result) const {
    if (result == static_cast<ssize_t>(io.range.length)) return;
    const char* const operation = io.direction == Direction::read ? "read" : "write";
    if (result < 0 && -result < CUFILEOP_BASE_ERR) {
      throw base::system_error(static_cast<int>(-result), operation, file_of(io).path(),
                               io.range.offset);
    }
    throw Error{{.code = ErrorCode::device,
                 .operation = operation,
                 .path = file_of(io).path(),
                 .offset = io.range.offset,
                 .cause = result < 0 ? fmt::format("cuFile error {}", -result)
                                     : fmt::format("cuFile moved {} of {} bytes", result,
                                                   io.range.length)}};
  }

 private:
  const cuda::CuFileTable* api_ = &cuda::cufile();
  std::map<const storage::OpenFile*, cuda::CuFileHandle> handles_;
  std::deque<cuda::CuFileRegistration> registrations_;
};

class Blocking final : public CuFileChannel {
 public:
  using CuFileChannel::CuFileChannel;

  void move(std::span<const Io> batch) override {
    const Io& io = batch.front();
    const auto offset = static_cast<off_t>(io.range.offset);
    const cuda::ContextScope scope{device()};
    const ssize_t result =
        io.direction == Direction::read
            ? api().read(handle_of(io), slot(0).data(), io.range.length, offset, 0)
            : api().write(handle_of(io), slot(0).data(), io.range.length, offset, 0);
    require_whole(io, result == -1 ? -errno : result);
  }
};

class Batched final : public CuFileChannel {
 public:
  explicit Batched(ChannelSetup given)
      : CuFileChannel{std::move(given)}, entries_(setup().files.size()), events_(entries_.size()) {
    const cuda::ContextScope scope{device()};
    cuda::check(api().batch_create(&batch_, static_cast<unsigned>(entries_.size())),
                fmt::format("set up a batch of {}", entries_.size()));
  }

  ~Batched() override {
    cuda::release_on(device(), [&](const auto&) {
      if (in_flight_ > 0) api().batch_cancel(batch_);
      api().batch_destroy(batch_);
    });
  }

  void submit(std::span<const Io> batch) override {
    std::ranges::transform(batch, entries_.begin(), [&](const Io& io) {
      return CUfileIOParams_t{
          .mode = CUFILE_BATCH,
          .u = {.batch = {.devPtr_base = slot(io.slot).data(),
                          .file_offset = static_cast<off_t>(io.range.offset),
                          .devPtr_offset = 0,
                          .size = io.range.length}},
          .fh = handle_of(io),
          .opcode = io.direction == Direction::read ? CUFILE_READ : CUFILE_WRITE,
          .cookie = const_cast<Io*>(&io)};
    });
    const cuda::ContextScope scope{device()};
    in_flight_ = static_cast<unsigned>(batch.size());
    cuda::check(api().batch_submit(batch_, in_flight_, entries_.data(), 0), "submit a batch");
  }

  void move(std::span<const Io> batch) override {
    const cuda::ContextScope scope{device()};
    while (in_flight_ > 0) {
      unsigned count = in_flight_;
      cuda::check(
          api().batch_status(batch_, count, &count, &events_[batch.size() - in_flight_], nullptr),
          "finish a batch");
      in_flight_ -= count;
    }
    for (const CUfileIOEvents_t& event : std::span{events_}.first(batch.size())) {
      const auto result = static_cast<ssize_t>(event.ret);
      require_whole(*static_cast<const Io*>(event.cookie),
                    event.status == CUFILE_COMPLETE || result < 0 ? result : -EIO);
    }
  }

 private:
  std::vector<CUfileIOParams_t> entries_;
  std::vector<CUfileIOEvents_t> events_;
  CUfileBatchHandle_t batch_ = nullptr;
  unsigned in_flight_ = 0;
};

/// Each slot has a stream.
class OnStreams final : public CuFileChannel {
 public:
  explicit OnStreams(ChannelSetup given) : CuFileChannel{std::move(given)} {
    if (api().read_async == nullptr || api().write_async == nullptr ||
        api().stream_register == nullptr || api().stream_deregister == nullptr) {
      throw Error{{.code = ErrorCode::unsupported,
                   .operation = "queue a transfer on a stream",
                   .cause = "that needs cuFile 1.7 or later"}};
    }
    const cuda::ContextScope scope{device()};
    for (std::size_t i = 0; i < setup().files.size(); ++i) {
      const Stream& stream =
          requests_.emplace_back(StreamRequest{.stream = Stream{device()}}).stream;
      // Registering only saves time, so a failure is ignored.
      api().stream_register(cuda::handle(stream), CU_FILE_STREAM_FIXED_BUF_OFFSET |
                                                      CU_FILE_STREAM_FIXED_FILE_OFFSET |
                                                      CU_FILE_STREAM_FIXED_FILE_SIZE);
    }
  }

  ~OnStreams() override {
    for (const StreamRequest& request : requests_) {
      cuda::quiesce(request.stream);
      cuda::release_on(device(),
                       [&](const auto&) { api().stream_deregister(cuda::handle(request.stream)); });
    }
  }

  void submit(std::span<const Io> batch) override {
    const cuda::ContextScope scope{device()};
    for (const Io& io : batch) {
      StreamRequest& request = requests_[io.slot];
      request.size = io.range.length;
      request.file_offset = static_cast<off_t>(io.range.offset);
      request.result = 0;
      cuda::check((io.direction == Direction::read ? api().read_async : api().write_async)(
                      handle_of(io), slot(io.slot).data(), &request.size, &request.file_offset,
                      &request.memory_offset, &request.result, cuda::handle(request.stream)),
                  "queue a transfer on a stream");
    }
  }

  void move(std::span<const Io> batch) override {
    for (const Io& io : batch) requests_[io.slot].stream.synchronize();
    for (const Io& io : batch) require_whole(io, requests_[io.slot].result);
  }

 private:
  /// cuFile may read these numbers, and writes the result, when the stream gets there.
  struct StreamRequest {
    Stream stream;
    std::size_t size = 0;
    off_t file_offset = 0;
    off_t memory_offset = 0;
    ssize_t result = 0;
  };

  std::deque<StreamRequest> requests_;
};

}  // namespace

std::unique_ptr<Channel> open_cufile_channel(ChannelSetup setup) {
  switch (setup.settings->type) {
    case TransferType::gds: return std::make_unique<Blocking>(std::move(setup));
    case TransferType::batch: return std::make_unique<Batched>(std::move(setup));
    default: return std::make_unique<OnStreams>(std::move(setup));
  }
}

}  // namespace headrace::cli::gdsio
