#include "cluster/agreement.hpp"

#include <new>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::cluster {
namespace {

ErrorDetails details_of(const std::exception_ptr& thrown, std::string_view operation) {
  ErrorDetails details{.code = ErrorCode::cancelled, .operation = std::string{operation}};
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return error.details();
  } catch (const std::bad_alloc&) {
    details.code = ErrorCode::out_of_memory;
    details.cause = "host memory ran out";
  } catch (const std::exception& error) {
    details.cause = "the caller stopped it with " + base::quote(error.what());
  } catch (...) {
    details.cause = "the caller stopped it";
  }
  return details;
}

Message encode(const ErrorDetails& details) {
  Message message;
  message.add(static_cast<std::uint64_t>(details.code)).add(details.operation).add(details.path);
  message.add(details.cause).add(details.hint).add(static_cast<unsigned>(details.system_error));
  if (details.offset) message.add(*details.offset);
  return message;
}

Error decode(std::string_view bytes, std::size_t rank) {
  Fields fields{bytes};
  ErrorDetails details;
  details.code = static_cast<ErrorCode>(fields.number());
  details.operation = fields.text();
  details.path = fields.text();
  details.cause = fmt::format("on rank {}, {}", rank, fields.text());
  details.hint = fields.text();
  details.system_error = static_cast<int>(fields.number());
  if (fields.has_more()) details.offset = fields.number();
  return Error{std::move(details)};
}

}  // namespace

std::string_view Fields::take(std::uint64_t size) {
  if (size > rest_.size()) {
    throw disagreement("work with the other ranks", "",
                       "one of them sent what this one does not expect",
                       "Make the same calls on all, with the same version of Headrace");
  }
  return std::exchange(rest_, rest_.substr(size)).substr(0, size);
}

void Agreement::try_local(const std::function<void()>& work) noexcept try {
  if (!error_) work();
} catch (...) {
  error_ = std::current_exception();
}

void Agreement::barrier() {
  barrier_after([] {});
}

void Agreement::barrier_after(const std::function<void()>& work) {
  std::ignore = all_gather([&](Message&) { work(); });
}

std::vector<std::string> Agreement::all_gather(const std::function<void(Message&)>& write) {
  Message own;
  try_local([&] { write(own); });
  if (error_) own = encode(details_of(error_, operation_));
  std::vector<std::string> messages =
      ranks_->all_gather(Message{}.add(operation_).add(error_ ? 1U : 0U).add(own.bytes()).bytes());
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));

  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    Fields fields{messages[rank]};
    if (const std::string_view operation = fields.text(); operation != operation_) {
      throw disagreement(operation_, "",
                         fmt::format("rank {} is trying to {}", rank, base::printable(operation)),
                         "Make the same calls on all ranks");
    }
    if (fields.number() != 0) throw decode(fields.text(), rank);
    messages[rank] = std::string{fields.text()};
  }
  return messages;
}

Error disagreement(std::string_view operation, std::string_view path, std::string cause,
                   std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = std::string{operation},
                .path = std::string{path},
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

}  // namespace headrace::cluster
