#pragma once

#include "codec/layout.hpp"
#include "codec/planes.hpp"
#include "codec/statistics.hpp"

// The encoder, for the `Threads` that serial_threads.hpp describes. NVRTC compiles this file too,
// so it includes no standard header.
namespace headrace::codec {

/// What it takes to encode one segment.
struct SegmentEncoding {
  const Header* header;
  const Symbol* symbols;  ///< `byte_values` for each plane.
  const Byte* plain_end;
  unsigned rows;
  Byte* raw_end;
  Byte* stream_end;  ///< rANS decodes in the opposite order, so a stream is written backwards.
};

/// One warp's work on a segment.
template <typename Threads>
class SegmentEncoder {
 public:
  /// Returns the length of the stream, in words.
  static unsigned run(const SegmentEncoding& segment) { return SegmentEncoder{segment}.encode(); }

 private:
  template <typename T>
  using PerLane = typename Threads::template PerLane<T>;

  explicit SegmentEncoder(const SegmentEncoding& segment) : segment_{segment} {}

  /// Everything runs backwards, so the first lane here plays the decoder's last one.
  template <typename T>
  static unsigned offset_from_end(unsigned lane) {
    return (lane + 1) * unsigned{sizeof(T)};
  }

  unsigned encode() {
    Threads::each_lane([&](unsigned lane) { states_[lane] = min_state; });
    with_number_size(segment_.header->number_size,
                     [&](auto size) { encode_rows<decltype(size)::value>(); });
    if (segment_.header->coded_planes == 0) return 0;
    Threads::each_lane([&](unsigned lane) {
      put_word(written_ + (2 * lane), states_[lane] >> word_bits);
      put_word(written_ + (2 * lane) + 1, states_[lane]);
    });
    return written_ + state_words;
  }

  template <unsigned Size>
  void encode_rows() {
    const bool is_rotated = segment_.header->is_rotated != 0;
    const unsigned raw_planes = segment_.header->raw_planes();
    const unsigned coded_planes = segment_.header->coded_planes;
    // The numbers are loaded a row ahead, so that no row waits for them.
    PerLane<Quads<Size>> next;
    load_row<Size>(next);
    Threads::loop(0, segment_.rows, [&](unsigned done) {
      PerLane<Quads<Size>> planes;
      Threads::each_lane(
          [&](unsigned lane) { planes[lane] = split_planes<Threads>(next[lane], is_rotated); });
      if (done + 1 < segment_.rows) load_row<Size>(next);
      store_raw<Size>(raw_planes, planes);
      for (unsigned coded = coded_planes; coded != 0; coded = Size == 1 ? 0 : coded & (coded - 1)) {
        encode_plane<Size>(Threads::top_bit(coded & (0U - coded)) % Size, planes);
      }
    });
  }

  template <unsigned Size>
  void load_row(PerLane<Quads<Size>>& numbers) {
    Threads::each_lane([&](unsigned lane) {
      numbers[lane] = Threads::template load<Quads<Size>>(segment_.plain_end -
                                                          offset_from_end<Quads<Size>>(lane));
    });
    segment_.plain_end -= lane_count * sizeof(Quads<Size>);
  }

  template <unsigned Size>
  void store_raw(unsigned raw_planes, PerLane<Quads<Size>>& planes) {
    for (unsigned plane = Size; plane-- > 0;) {
      if (!has_plane(raw_planes, plane)) continue;
      Threads::each_lane([&](unsigned lane) {
        Threads::store(segment_.raw_end - offset_from_end<unsigned>(lane), planes[lane].at[plane]);
      });
      segment_.raw_end -= row_numbers;
    }
  }

  template <unsigned Size>
  void encode_plane(unsigned plane, PerLane<Quads<Size>>& planes) {
    const Symbol* const symbols = segment_.symbols + (plane * byte_values);
    // An index that is known only at run time would move the planes out of a GPU's registers.
    PerLane<unsigned> quads{};
    Threads::each_lane([&](unsigned lane) {
      for (unsigned i = 0; i < Size; ++i) quads[lane] |= i == plane ? planes[lane].at[i] : 0;
    });
    for (unsigned step = lane_numbers; step-- > 0;) {
      Threads::each_lane([&](unsigned lane) {
        const Symbol symbol = symbols[Threads::byte_of(quads[lane], step)];
        states_[lane] = push(states_[lane], symbol, slot_bits_for(Size));
      });
    }
  }

  /// Within `each_lane`: the state from which the decoder gets the symbol and the given state.
  unsigned push(unsigned state, Symbol symbol, unsigned slot_bits) {
    const unsigned frequency = symbol.frequency;
    const bool is_full = state >= frequency * (state_limit >> slot_bits);
    const unsigned index = Threads::take_number(written_, is_full);
    if (is_full) put_word(index, state);
    state = is_full ? state >> word_bits : state;
    // The reciprocal gives the quotient or one less.
    auto quotient = static_cast<unsigned>(1ULL * state * symbol.reciprocal >> 32);
    quotient += state - (quotient * frequency) >= frequency ? 1 : 0;
    return state + symbol.start + (quotient * ((1U << slot_bits) - frequency));
  }

  void put_word(unsigned index, unsigned bits) {
    Threads::store(segment_.stream_end - offset_from_end<Word>(index), static_cast<Word>(bits));
  }

  SegmentEncoding segment_;
  unsigned written_ = 0;
  PerLane<unsigned> states_;
};

/// Encodes one block. The threads share this object, which needs no initial value. They call
/// `start`, pass every whole `Piece` of the plain bytes to the counter that it returns, and call
/// `finish`. That pass is left to the caller so that a kernel can compute the checksum in it too.
/// `Segments` may replace the work on a segment with a faster equal.
template <typename Threads, typename Segments = SegmentEncoder<Threads>>
class BlockEncoder {
 public:
  auto start(NumberLayout numbers) { return statistics_.start(numbers.size, is_rotated(numbers)); }

  /// Writes the padded block. The checksum is left to the caller.
  BlockCode finish(const Byte* plain, unsigned plain_size, NumberLayout numbers, Byte* stored) {
    BlockCode code{.stored_size = plain_size, .checksum = 0, .kind = BlockKind::raw};
    if (encode_planes(plain, plain_size, numbers, stored)) {
      gather(plain + plain_size, stored);
      code = {.stored_size = layout_.stored_size(), .checksum = 0, .kind = BlockKind::rans};
    } else {
      Threads::copy(stored, plain, plain_size);
    }
    Threads::for_each((0U - code.stored_size) % block_alignment,
                      [&](unsigned index) { stored[code.stored_size + index] = 0; });
    return code;
  }

 private:
  static bool is_rotated(NumberLayout numbers) { return numbers.is_float && numbers.size > 1; }

  /// Writes the raw planes to their place and the streams to the end of the room. It returns
  /// whether the block shrinks.
  bool encode_planes(const Byte* plain, unsigned plain_size, NumberLayout numbers, Byte* stored) {
    if (plain_size < row_numbers * numbers.size || plain_size % numbers.size != 0) return false;
    statistics_.finish(numbers.size, plain_size);
    Threads::once([&] { choose_modes(plain_size, numbers); });
    Header& header = layout_.header;
    if ((header.constant_planes | header.coded_planes) == 0) return false;

    Threads::for_each_by_warp(layout_.segments, [&](unsigned index) {
      const Segment segment = layout_.segment(index);
      const unsigned plain_end = segment.plain + (segment.rows * row_numbers * numbers.size);
      const unsigned raw_end = segment.raw + (segment.rows * layout_.raw_row_size);
      const unsigned words = Segments::run({.header = &header,
                                            .symbols = statistics_.symbols(),
                                            .plain_end = plain + plain_end,
                                            .rows = segment.rows,
                                            .raw_end = stored + raw_end,
                                            .stream_end = stored + stream_end(index)});
      Threads::for_each_in_warp(
          1, [&](unsigned) { header.stream_words[index] = static_cast<Word>(words); });
    });
    Threads::once([&] { layout_.arrange(plain_size); });
    return layout_.stored_size() < plain_size;
  }

  void choose_modes(unsigned plain_size, NumberLayout numbers) {
    Header& header = layout_.header;
    header = {};
    header.number_size = numbers.size;
    header.is_rotated = is_rotated(numbers) ? 1 : 0;
    // A coded plane is far slower to read than a raw one, so it has to save 3%. That leaves the
    // mantissas of weights raw, which would save 0.3%.
    const unsigned raw_size = plain_size / numbers.size;
    const unsigned worthwhile_size = raw_size - (raw_size / 32);
    const unsigned states_size = (plain_size + segment_size - 1) / segment_size * 2 * state_words;
    Threads::loop(0, numbers.size, [&](unsigned plane) {
      const unsigned values = statistics_.values_below(plane, byte_values);
      const unsigned overhead = (values * table_entry_size) + states_size;
      if (values == 1) {
        header.constant_planes |= static_cast<Byte>(1U << plane);
        header.arguments[plane] = statistics_.commonest_value(plane);
      } else if (statistics_.coded_size(plane) + overhead < worthwhile_size) {
        header.coded_planes |= static_cast<Byte>(1U << plane);
        header.arguments[plane] = static_cast<Byte>(values - 1);
      }
    });
    layout_.arrange(plain_size);
  }

  /// Where a stream ends until the lengths of all are known. A byte adds less than 13 bits to it.
  /// The first one starts more than its own room past the raw planes, so no stream overlaps its
  /// final place, nor does that place overlap a later stream.
  [[nodiscard]] unsigned stream_end(unsigned index) const {
    constexpr auto room_for = [](unsigned bytes) { return (bytes / 8 * 13) + (2 * state_words); };
    static_assert(sizeof(Header) + ((max_segments + 1) * room_for(segment_size)) <= encoding_room);
    const unsigned rows = segment_size / row_numbers / layout_.header.number_size;
    const unsigned room = room_for(segment_size - (rows * layout_.raw_row_size));
    return encoding_room - ((max_segments - 1 - index) * room);
  }

  /// Puts everything but the raw planes in its place.
  void gather(const Byte* plain_end, Byte* stored) {
    const Header& header = layout_.header;
    Threads::loop(0, layout_.segments, [&](unsigned index) {
      const unsigned size = 2U * header.stream_words[index];
      Threads::copy(stored + layout_.streams[index], stored + stream_end(index) - size, size);
    });
    Threads::for_each(header.number_size * byte_values, [&](unsigned index) {
      const unsigned plane = index / byte_values;
      const unsigned value = index % byte_values;
      const Symbol symbol = statistics_.symbols()[index];
      if (!has_plane(header.coded_planes, plane) || symbol.frequency == 0) return;
      Byte* const entry = stored + layout_.tables[plane] +
                          (statistics_.values_below(plane, value) * table_entry_size);
      entry[0] = static_cast<Byte>(value);
      entry[1] = static_cast<Byte>(symbol.start);
      entry[2] = static_cast<Byte>(symbol.start >> 8);
    });
    const Byte* const tail = plain_end - layout_.tail_size;
    Threads::for_each(layout_.tail_size,
                      [&](unsigned index) { stored[layout_.tail + index] = tail[index]; });
    Threads::once([&] { Threads::store(stored, header); });
  }

  Statistics<Threads> statistics_;
  Layout layout_;
};

/// All three steps of a `BlockEncoder`, for a caller that has no use for the counting pass.
template <typename Threads, typename Segments = SegmentEncoder<Threads>>
BlockCode encode_block(const Byte* plain, unsigned plain_size, NumberLayout numbers, Byte* stored,
                       BlockEncoder<Threads, Segments>& encoder) {
  const auto count = encoder.start(numbers);
  Threads::for_each(plain_size / unsigned{sizeof(Piece)}, [&](unsigned index) {
    count(Threads::template load<Piece>(plain + (index * sizeof(Piece))));
  });
  return encoder.finish(plain, plain_size, numbers, stored);
}

}  // namespace headrace::codec
