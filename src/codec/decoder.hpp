#pragma once

#include "codec/layout.hpp"
#include "codec/planes.hpp"

// The decoder, for the `Threads` that serial_threads.hpp describes. It trusts no stored byte.
// NVRTC compiles this file too, so it includes no standard header.
namespace headrace::codec {

/// One slot of a table: the byte that it decodes to, then its distance from the first slot of that
/// byte, then how many slots the byte has.
struct Slot {
  static constexpr unsigned distance_shift = 8;
  static constexpr unsigned distance_mask = 0xfff;
  static constexpr unsigned frequency_shift = 20;

  unsigned bits;

  [[nodiscard]] constexpr unsigned distance() const {
    return bits >> distance_shift & distance_mask;
  }
  [[nodiscard]] constexpr unsigned frequency() const { return bits >> frequency_shift; }
};

/// The most words that one plane of one row takes from a stream.
inline constexpr unsigned max_row_words = row_numbers;

/// What the threads of a decoder share. It needs no initial value.
struct DecoderMemory {
  struct Entry {
    unsigned start;
    Slot first_slot;
  };

  Slot slots[max_slots];
  Entry entries[byte_values];  ///< Those of the table that is being read.
  Word rings[max_segments][2 * max_row_words];
  Layout layout;
  bool has_layout;
};

/// What it takes to decode one segment.
struct SegmentDecoding {
  const Header* header;
  const Slot* slots;  ///< A table for each plane, coded or not.
  const Byte* raw;
  const Byte* stream;
  unsigned stream_words;
  unsigned rows;
  Byte* plain;
  Word* ring;
};

/// Reads a stream through a ring in shared memory. Its next part is always on the way to the lanes'
/// registers, so that no step waits for global memory. Past its end, a stream reads as zeros.
template <typename Threads>
class StreamReader {
 public:
  explicit StreamReader(const SegmentDecoding& segment)
      : stream_{segment.stream}, size_{segment.stream_words}, ring_{segment.ring} {
    fetch();
  }

  /// Makes sure that `max_row_words` can be taken.
  void refill() {
    if (filled_ - taken_ >= max_row_words) return;
    Threads::sync_lanes();
    Threads::each_lane([&](unsigned lane) {
      Word* const part = ring_ + (filled_ % ring_size) + lane;
      for (unsigned i = 0; i < lane_numbers; ++i) {
        part[i * lane_count] = static_cast<Word>(fetched_[lane].at[i]);
      }
    });
    Threads::sync_lanes();
    filled_ += max_row_words;
    fetch();
  }

  /// Within `each_lane`: the state, with the next word shifted in if it has become too small.
  unsigned renormalise(unsigned state) {
    const bool wants = state < min_state;
    const unsigned word = ring_[Threads::take_number(taken_, wants) % ring_size];
    return wants ? state << word_bits | word : state;
  }

  [[nodiscard]] unsigned first_state(unsigned lane) const {
    return ring_[2 * lane] | unsigned{ring_[(2 * lane) + 1]} << word_bits;
  }
  void skip_states() { taken_ = state_words; }

  [[nodiscard]] bool is_at_end() const { return taken_ == size_; }

 private:
  static constexpr unsigned ring_size = 2 * max_row_words;

  void fetch() {
    Threads::each_lane([&](unsigned lane) {
      for (unsigned i = 0; i < lane_numbers; ++i) {
        const unsigned index = filled_ + lane + (i * lane_count);
        fetched_[lane].at[i] =
            index < size_ ? Threads::template load<Word>(stream_ + (index * sizeof(Word))) : 0U;
      }
    });
  }

  const Byte* stream_;
  unsigned size_;
  Word* ring_;
  unsigned taken_ = 0;
  unsigned filled_ = 0;
  typename Threads::template PerLane<Quads<lane_numbers>> fetched_;
};

/// One warp's work on a segment.
template <typename Threads>
class SegmentDecoder {
 public:
  /// Whether the stream was well formed. On a GPU, each lane answers for itself.
  static bool run(const SegmentDecoding& segment) { return SegmentDecoder{segment}.decode(); }

 private:
  template <typename T>
  using PerLane = typename Threads::template PerLane<T>;

  explicit SegmentDecoder(const SegmentDecoding& segment) : segment_{segment}, reader_{segment} {}

  bool decode() {
    const bool has_stream = segment_.stream_words > 0;
    bool is_valid = true;
    reader_.refill();
    Threads::each_lane([&](unsigned lane) {
      states_[lane] = has_stream ? reader_.first_state(lane) : min_state;
      is_valid &= states_[lane] >= min_state && states_[lane] < state_limit;
    });
    if (has_stream) reader_.skip_states();
    with_number_size(segment_.header->number_size,
                     [&](auto size) { decode_rows<decltype(size)::value>(); });
    Threads::each_lane([&](unsigned lane) { is_valid &= states_[lane] == min_state; });
    return is_valid && reader_.is_at_end();
  }

  template <unsigned Size>
  void decode_rows() {
    const Header& header = *segment_.header;
    const bool is_rotated = header.is_rotated != 0;
    const unsigned raw_planes = header.raw_planes();
    const unsigned coded_planes = header.coded_planes;
    // The raw planes are loaded a row ahead, so that no row waits for them.
    PerLane<Quads<Size>> next;
    Threads::each_lane([&](unsigned lane) {
      for (unsigned i = 0; i < Size; ++i) next[lane].at[i] = header.arguments[i] * 0x01010101U;
    });
    load_raw<Size>(raw_planes, next);
    Threads::loop(0, segment_.rows, [&](unsigned row) {
      PerLane<Quads<Size>> planes = next;
      if (row + 1 < segment_.rows) load_raw<Size>(raw_planes, next);
      for (unsigned coded = coded_planes; coded != 0;) {
        const unsigned plane = Threads::top_bit(coded) % Size;
        coded = Size == 1 ? 0 : coded ^ (1U << plane);
        decode_plane<Size>(plane, planes);
      }
      Threads::each_lane([&](unsigned lane) {
        Threads::store(segment_.plain + (lane * sizeof(Quads<Size>)),
                       join_planes<Threads>(planes[lane], is_rotated));
      });
      segment_.plain += lane_count * sizeof(Quads<Size>);
    });
  }

  template <unsigned Size>
  void load_raw(unsigned raw_planes, PerLane<Quads<Size>>& planes) {
    for (unsigned plane = 0; plane < Size; ++plane) {
      if (!has_plane(raw_planes, plane)) continue;
      Threads::each_lane([&](unsigned lane) {
        planes[lane].at[plane] =
            Threads::template load<unsigned>(segment_.raw + (lane * sizeof(unsigned)));
      });
      segment_.raw += row_numbers;
    }
  }

  template <unsigned Size>
  void decode_plane(unsigned plane, PerLane<Quads<Size>>& planes) {
    constexpr unsigned slot_bits = slot_bits_for(Size);
    const Slot* const table = segment_.slots + (plane << slot_bits);
    reader_.refill();
    PerLane<unsigned> quads{};
    for (unsigned step = 0; step < lane_numbers; ++step) {
      Threads::each_lane([&](unsigned lane) {
        const unsigned state = states_[lane];
        const Slot slot = table[state % (1U << slot_bits)];
        quads[lane] = Threads::pick_bytes(quads[lane], slot.bits, 0x4321);
        states_[lane] =
            reader_.renormalise((slot.frequency() * (state >> slot_bits)) + slot.distance());
      });
    }
    // An index that is known only at run time would move the planes out of a GPU's registers.
    Threads::each_lane([&](unsigned lane) {
      for (unsigned i = 0; i < Size; ++i) {
        planes[lane].at[i] = i == plane ? quads[lane] : planes[lane].at[i];
      }
    });
  }

  SegmentDecoding segment_;
  StreamReader<Threads> reader_;
  PerLane<unsigned> states_;
};

/// Whether the block has a valid header, by which its parts fill exactly its stored size.
template <typename Threads>
bool read_layout(const Byte* stored, unsigned stored_size, unsigned plain_size, Layout& layout) {
  if (stored_size < sizeof(Header)) return false;
  layout.header = Threads::template load<Header>(stored);
  const Header& header = layout.header;
  const unsigned size = header.number_size;
  if (size != 1 && size != 2 && size != 4 && size != 8) return false;
  if (plain_size % size != 0 || header.is_rotated > (size == 1 ? 0 : 1)) return false;
  const unsigned not_raw = header.constant_planes | header.coded_planes;
  if (not_raw >> size != 0 || (header.constant_planes & header.coded_planes) != 0) return false;
  layout.arrange(plain_size);

  bool is_valid = layout.stored_size() == stored_size;
  for (unsigned plane = 0; plane < max_planes; ++plane) {
    is_valid &= has_plane(header.constant_planes, plane) ||
                has_plane(header.coded_planes, plane) == (header.arguments[plane] != 0);
  }
  const unsigned streams = header.coded_planes != 0 ? layout.segments : 0;
  for (unsigned index = 0; index < max_segments; ++index) {
    const unsigned words = header.stream_words[index];
    is_valid &= index < streams ? words >= state_words : words == 0;
  }
  return is_valid;
}

/// Fills the slots of a coded plane, if its table is valid.
template <typename Threads>
bool read_table(const Byte* stored, unsigned plane, DecoderMemory& memory) {
  const Layout& layout = memory.layout;
  const unsigned slot_count = 1U << slot_bits_for(layout.header.number_size);
  const unsigned count = layout.header.table_entries(plane);
  const bool is_valid = Threads::all_of(count, [&](unsigned index) {
    const Byte* const entry = stored + layout.tables[plane] + (index * table_entry_size);
    const unsigned start = entry[1] | unsigned{entry[2]} << 8;
    const unsigned end = index + 1 < count ? entry[4] | unsigned{entry[5]} << 8 : slot_count;
    memory.entries[index] = {start, {entry[0] | (end - start) << Slot::frequency_shift}};
    return start < end && end <= slot_count && (index > 0 || start == 0);
  });
  if (!is_valid) return false;
  Threads::for_each_by_warp(count, [&](unsigned index) {
    const DecoderMemory::Entry entry = memory.entries[index];
    Slot* const slots = memory.slots + (plane * slot_count) + entry.start;
    Threads::for_each_in_warp(entry.first_slot.frequency(), [&](unsigned distance) {
      slots[distance] = {entry.first_slot.bits | distance << Slot::distance_shift};
    });
  });
  return true;
}

/// Fills `plain` and returns true, unless the block is malformed. The checksum is left to the
/// caller. `Segments` may replace the work on a segment with a faster equal.
template <typename Threads, typename Segments = SegmentDecoder<Threads>>
bool decode_block(const BlockCode& code, const Byte* stored, Byte* plain, unsigned plain_size,
                  DecoderMemory& memory) {
  if (code.stored_size == 0 || code.stored_size > plain_size || plain_size > block_size) {
    return false;
  }
  if (code.kind == BlockKind::raw && code.stored_size == plain_size) {
    Threads::copy(plain, stored, plain_size);
    return true;
  }
  if (code.kind != BlockKind::rans) return false;

  Threads::once([&] {
    memory.has_layout = read_layout<Threads>(stored, code.stored_size, plain_size, memory.layout);
  });
  if (!memory.has_layout) return false;
  const Layout& layout = memory.layout;
  for (unsigned plane = 0; plane < layout.header.number_size; ++plane) {
    if (!has_plane(layout.header.coded_planes, plane)) continue;
    if (!read_table<Threads>(stored, plane, memory)) return false;
  }
  Threads::for_each(layout.tail_size, [&](unsigned index) {
    plain[plain_size - layout.tail_size + index] = stored[layout.tail + index];
  });
  return Threads::all_of_by_warp(layout.segments, [&](unsigned index) {
    const Segment segment = layout.segment(index);
    return Segments::run({.header = &layout.header,
                          .slots = memory.slots,
                          .raw = stored + segment.raw,
                          .stream = stored + layout.streams[index],
                          .stream_words = layout.header.stream_words[index],
                          .rows = segment.rows,
                          .plain = plain + segment.plain,
                          .ring = memory.rings[index]});
  });
}

}  // namespace headrace::codec
