#include "transfer/request/step.hpp"

namespace headrace::transfer {

void parts_of(std::span<const Piece> pieces, const std::byte* landing, std::vector<Part>& parts) {
  parts.clear();
  for (const Piece& piece : pieces) {
    Part* const last = parts.empty() ? nullptr : &parts.back();
    if (last != nullptr && last->tag == piece.tag &&
        last->place + last->bytes.size() == piece.memory) {
      last->bytes = {last->bytes.data(), last->bytes.size() + piece.bytes()};
    } else {
      parts.push_back(
          {piece.tag, piece.memory, {landing == nullptr ? piece.memory : landing, piece.bytes()}});
    }
    if (landing != nullptr) landing += piece.bytes();
  }
}

}  // namespace headrace::transfer
