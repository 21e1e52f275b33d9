#pragma once

#include "codec/layout.hpp"
#include "codec/planes.hpp"

// How the encoder finds each plane's table and what coding the plane would save. All of it is
// integer arithmetic, so that every machine gives the same bytes. NVRTC compiles this file too, so
// it includes no standard header.
namespace headrace::codec {

/// The slots of one byte value, as the encoder needs them.
struct alignas(8) Symbol {
  Word start;
  Word frequency;       ///< 0 if the plane does not hold the value.
  unsigned reciprocal;  ///< (2^32 - 1) / frequency.
};

/// Plain bytes are counted in pieces of this type. A shorter rest is in the tail, and not counted.
using Piece = Quads<4>;

/// The statistics of one block, shared by the `Threads` that serial_threads.hpp describes.
template <typename Threads>
class Statistics {
 public:
  /// Counts the bytes of pieces of numbers. Any thread may call it.
  class Counter {
   public:
    explicit Counter(Statistics& statistics)
        : statistics_{&statistics}, rotated_bits_{statistics.rotated_bits_} {}

    /// Bytes are counted by their offset modulo 8, whatever the size of a number. So one loop
    /// serves all sizes, and increments of the same count are further apart.
    void operator()(const Piece& piece) const {
      for (unsigned i = 0; i < 4; ++i) {
        const unsigned rotated = blend_bits(0xfffefffeU, piece.at[i] << 1, piece.at[i] >> 15);
        const unsigned quad = blend_bits(rotated_bits_.at[i % 2], rotated, piece.at[i]);
        for (unsigned byte = 0; byte < 4; ++byte) {
          unsigned* const counts = statistics_->counts_[(i % 2 * 4) + byte];
          Threads::add_atomically(counts[Threads::byte_of(quad, byte)], 1);
        }
      }
    }

   private:
    Statistics* statistics_;
    Quads<2> rotated_bits_;
  };

  Counter start(unsigned number_size, bool is_rotated) {
    Threads::for_each(byte_values, [&](unsigned value) {
      for (auto& counts : counts_) counts[value] = 0;
    });
    Threads::once([&] {
      const unsigned bits = !is_rotated ? 0 : number_size == 2 ? 0xffffffffU : 0xffff0000U;
      rotated_bits_ = {{number_size == 8 ? 0 : bits, bits}};
    });
    return Counter{*this};
  }

  /// Makes the tables, once all pieces of `plain_size` bytes have been counted.
  void finish(unsigned number_size, unsigned plain_size) {
    const unsigned slot_bits = slot_bits_for(number_size);
    const unsigned total = (plain_size - (plain_size % unsigned{sizeof(Piece)})) / number_size;
    // A value that is at least this common gets a slot even if every other value takes one.
    const unsigned min_common = (total / ((1U << slot_bits) - byte_values)) + 1;
    Threads::for_each(byte_values, [&](unsigned value) {
      Threads::loop(number_size, max_planes, [&](unsigned offset) {
        counts_[offset & (number_size - 1)][value] += counts_[offset][value];
      });
    });
    Threads::for_each_by_warp(number_size, [&](unsigned plane) {
      Threads::for_each_in_warp(1, [&](unsigned) { sum_up(plane, min_common); });
    });
    Threads::for_each(number_size * byte_values, [&](unsigned index) {
      assign_slots(index / byte_values, index % byte_values, slot_bits);
    });
  }

  [[nodiscard]] const Symbol* symbols() const { return symbols_; }

  /// How many values below this one the plane holds. `byte_values` gives the count of all.
  [[nodiscard]] unsigned values_below(unsigned plane, unsigned value) const {
    return below_[plane][value].values;
  }

  [[nodiscard]] Byte commonest_value(unsigned plane) const { return planes_[plane].commonest; }

  /// About how many bytes of the streams the plane would take.
  [[nodiscard]] unsigned coded_size(unsigned plane) const {
    return planes_[plane].cost >> (cost_fraction_bits + 3);
  }

 private:
  static constexpr unsigned cost_fraction_bits = 8;

  /// Sums over a plane's values below some value.
  struct alignas(8) Sums {
    unsigned common_count;
    Word rare_values;
    Word values;
  };

  struct Plane {
    unsigned cost;  ///< In bits, as a fixed-point number.
    Byte commonest;
  };

  void sum_up(unsigned plane, unsigned min_common) {
    Sums sums{};
    unsigned commonest = 0;  // The count above the value, so that one maximum finds both.
    for (unsigned value = 0; value < byte_values; ++value) {
      below_[plane][value] = sums;
      const unsigned count = counts_[plane][value];
      const bool is_common = count >= min_common;
      sums = {.common_count = sums.common_count + (is_common ? count : 0),
              .rare_values = static_cast<Word>(sums.rare_values + (count > 0 && !is_common)),
              .values = static_cast<Word>(sums.values + (count > 0))};
      commonest = (count << 8 | value) > commonest ? count << 8 | value : commonest;
    }
    below_[plane][byte_values] = sums;
    planes_[plane] = {.cost = 0, .commonest = static_cast<Byte>(commonest)};
  }

  /// Each rare value gets one slot, and the common ones share the rest by their counts.
  void assign_slots(unsigned plane, unsigned value, unsigned slot_bits) {
    const Sums all = below_[plane][byte_values];
    const auto start_of = [&](Sums below) {
      const unsigned shared_slots = (1U << slot_bits) - all.rare_values;
      return below.rare_values + (below.common_count * shared_slots / all.common_count);
    };
    const unsigned start = start_of(below_[plane][value]);
    const unsigned frequency = start_of(below_[plane][value + 1]) - start;
    symbols_[(plane * byte_values) + value] = {.start = static_cast<Word>(start),
                                               .frequency = static_cast<Word>(frequency),
                                               .reciprocal = frequency > 0 ? ~0U / frequency : 0};
    if (frequency == 0) return;
    const unsigned bits = (slot_bits << cost_fraction_bits) - log2_of(frequency);
    Threads::add_atomically(planes_[plane].cost, counts_[plane][value] * bits);
  }

  /// As a fixed-point number, within 0.02. Between powers of two it follows a parabola.
  static unsigned log2_of(unsigned frequency) {
    constexpr unsigned one = 1U << cost_fraction_bits;
    const unsigned whole = Threads::top_bit(frequency);
    const unsigned fraction = (frequency * one >> whole) - one;
    return (whole * one) + fraction + (fraction * (one - fraction) / (3 * one));
  }

  Quads<2> rotated_bits_;  ///< The top 16 bits of each number within eight bytes, or none.
  unsigned counts_[max_planes][byte_values];
  Sums below_[max_planes][byte_values + 1];
  Symbol symbols_[max_planes * byte_values];
  Plane planes_[max_planes];
};

}  // namespace headrace::codec
