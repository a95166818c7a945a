// From device memory, in any format, into the matrices in threadgroup memory. Rows that do not
// exist and channels past the head's end become zeros: they are multiplied too, and 0 * NaN is NaN.
#pragma once

#include "shader/kernels/blocks.h"

namespace kernels {

struct Source {
  const constant Rows* rows;
  Format reading;
  Shared places;
  int count;  ///< Of rows: a multiple of four.
  int first_channel;
  int channels;  ///< Of a whole row.
  int head;
  /// If set, codes are staged as they are, and their factors go to `factors`, as [run, row].
  bool keeps_codes;
  Shared factors;
};

/// A matrix of `T`, of which the runs of channels from `Always` on are staged only if they are
/// used.
template <class T, int Channels, int Always, int Pitch, bool Transposed>
struct Target {
  using Type = T;
  FOVEAL_CONSTANT int kChannels = Channels;
  FOVEAL_CONSTANT int kPitch = Pitch;
  FOVEAL_CONSTANT bool kTransposed = Transposed;

  static FOVEAL_INLINE bool uses(int channel, int channels) {
    return channel < Always || channel / kRun * kRun < channels;
  }
  static FOVEAL_INLINE int offset(int row, int channel) {
    return Transposed ? stored_row(channel) * Pitch + row * Number<T>::kBytes
                      : stored_row(row) * Pitch + channel * Number<T>::kBytes;
  }
};

// A piece is eight adjacent channels of a row. `fetch` only loads, so that several pieces are on
// their way before the first is looked at. A piece that is not fetched holds zeros.

template <class Stored>
struct FloatPiece {
  Packed<Stored, 8> elements;

  FOVEAL_INLINE void fetch(Source, Slot, Address row, int channel) {
    elements.read(row + channel * Number<Stored>::kBytes);
  }
  FOVEAL_INLINE float factor() const { return 1; }
  template <class T>
  FOVEAL_INLINE uint bits(int i, float) const {
    return is_same<T, Stored>::value ? elements.bits(i) : Number<T>::to(elements.get(i));
  }
};

struct Fp8Piece {
  uint2 codes;
  float scale;

  FOVEAL_INLINE void fetch(Source source, Slot slot, Address row, int channel) {
    codes = load<uint2>(row + channel);
    scale = fp8_factor(*source.rows, slot, source.head, channel);
  }
  FOVEAL_INLINE float factor() const { return scale; }
  template <class T>
  FOVEAL_INLINE uint bits(int i, float times) const {
    return Number<T>::to(from_fp8(codes[i / 4] >> i % 4 * 8) * times);
  }
};

/// Of q8_0 or q4_0, whose blocks are only aligned to two bytes.
template <bool IsQ8>
struct BlockPiece {
  uint pairs[4];
  uint scale;
  int shift;

  FOVEAL_INLINE void fetch(Source, Slot, Address row, int channel) {
    Address block = row + channel / kBlockChannels * (IsQ8 ? kQ8BlockBytes : kQ4BlockBytes);
    scale = load<ushort>(block);
    shift = (channel & 16) / 4;
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i)
      pairs[i] = load<ushort>(block + 2 + channel % (IsQ8 ? 32 : 16) + 2 * i);
  }
  FOVEAL_INLINE float factor() const { return Number<half>::from(scale); }
  template <class T>
  FOVEAL_INLINE uint bits(int i, float times) const {
    const uint byte = pairs[i / 2] >> i % 2 * 8;
    return Number<T>::to((IsQ8 ? from_q8(byte) : from_q4(byte >> shift)) * times);
  }
};

FOVEAL_INLINE void keep_factor(Source source, int row, int channel, float factor) {
  if (!source.keeps_codes || channel % kRun != 0) return;
  store(source.factors + (channel / kRun * source.count + row) * 4, factor);
}

/// A thread takes a piece of each of four rows, which it can also transpose in its registers.
template <class Piece, class To>
FOVEAL_INLINE void stage_pieces(Source source, Shared matrix, Thread t) {
  using T = typename To::Type;
  const int pieces = To::kChannels / 8;
  const int quads = source.count / 4;
  for (int item = t.index; item < quads * pieces; item += t.count) {
    // Adjacent threads write adjacent words.
    const int row = (To::kTransposed ? item % quads : item / pieces) * 4;
    const int channel = (To::kTransposed ? item / quads : item % pieces) * 8;
    if (!To::uses(channel, source.channels - source.first_channel)) continue;

    Piece fetched[4] = {};
    FOVEAL_UNROLL
    for (int r = 0; r < 4; ++r) {
      const Place place = read_place(source.places, row + r);
      if (!place.exists() || source.first_channel + channel >= source.channels) continue;
      fetched[r].fetch(source, place.slot, source.rows->values.data + place.offset,
                       source.first_channel + channel);
    }
    Packed<T, 4> columns[8];
    FOVEAL_UNROLL
    for (int r = 0; r < 4; ++r) {
      keep_factor(source, row + r, channel, fetched[r].factor());
      const float times = source.keeps_codes ? 1.0F : fetched[r].factor();
      Packed<T, 8> piece;
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint bits = fetched[r].template bits<T>(i, times);
        piece.set_bits(i, bits);
        columns[i].set_bits(r, bits);
      }
      if (!To::kTransposed) piece.write(matrix + To::offset(row + r, channel));
    }
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (To::kTransposed) columns[i].write(matrix + To::offset(row, channel + i));
    }
  }
}

/// Takes any strides, alignment and format. `read(slot, row, channel)` gives an element.
template <class To, class Read>
FOVEAL_INLINE void stage_elements(Source source, Shared matrix, Thread t, Read read) {
  for (int item = t.index; item < source.count * To::kChannels; item += t.count) {
    const int row = item / To::kChannels;
    const int channel = item % To::kChannels;
    if (!To::uses(channel, source.channels - source.first_channel)) continue;
    const Place place = read_place(source.places, row);
    Element element = {0, 0};
    if (place.exists() && source.first_channel + channel < source.channels) {
      element = read(place.slot, row, source.first_channel + channel);
    }
    keep_factor(source, row, channel, element.factor);
    const float x = source.keeps_codes ? element.code : element.code * element.factor;
    store(matrix + To::offset(row, channel), Number<typename To::Type>::to(x));
  }
}

struct ReadCache {
  const constant Rows* rows;
  int head;

  FOVEAL_INLINE Element operator()(Slot slot, int, int channel) const {
    return element_of(*rows, slot, head, channel);
  }
};

/// Stages keys or values.
template <class To>
FOVEAL_INLINE void stage_cache(Source source, Shared matrix, Thread t) {
  using T = typename To::Type;
  const bool widens = Number<T>::kBytes == 4;
  if (source.reading == Number<T>::kFormat) {
    stage_pieces<FloatPiece<T>, To>(source, matrix, t);
  } else if (source.reading == Format::q8_0) {
    stage_pieces<BlockPiece<true>, To>(source, matrix, t);
  } else if (source.reading == Format::q4_0) {
    stage_pieces<BlockPiece<false>, To>(source, matrix, t);
  } else if (source.reading == Format::fp8) {
    stage_pieces<Fp8Piece, To>(source, matrix, t);
  } else if (widens && source.reading == Format::f16) {
    stage_pieces<FloatPiece<half>, To>(source, matrix, t);
  } else if (widens && source.reading == Format::bf16) {
    stage_pieces<FloatPiece<bfloat>, To>(source, matrix, t);
  } else {
    stage_elements<To>(source, matrix, t, ReadCache{source.rows, source.head});
  }
}

/// One channel of a query, with its bias.
FOVEAL_INLINE float query_value(const constant Attention& a, Features f, Slot slot, int head,
                                int channel) {
  Address from = at(a.q.values, slot, head, channel);
  const float x = a.q.values.format == Format::fp8
                      ? from_fp8(load<uchar>(from)) * fp8_factor(a.q, slot, head, channel)
                      : load_number(from, a.q.values.format);
  return has(f, Option::q_bias) ? x + number(a.q_bias, head, channel) : x;
}

struct ReadQueries {
  const constant Attention* a;
  Features f;
  Tile tile;

  FOVEAL_INLINE Element operator()(Slot slot, int row, int channel) const {
    return {query_value(*a, f, slot, row_of(*a, f, tile, row).head, channel), 1};
  }
};

/// Stages `kQueryChannels` of the tile's rows, up to a whole matrix of them.
template <class To>
FOVEAL_INLINE void stage_queries(const constant Attention& a, Features f, Tile tile, Shared places,
                                 int first_channel, Shared matrix, Thread t) {
  using Q = typename To::Type;
  const int count = ceil_div(tile.rows, kSide) * kSide;
  const Source source = {&a.q, f.q_reading, places, count, first_channel, f.d, 0, false, matrix};
  if (f.q_reading == Number<Q>::kFormat) {
    stage_pieces<FloatPiece<Q>, To>(source, matrix, t);
  } else {
    stage_elements<To>(source, matrix, t, ReadQueries{&a, f, tile});
  }
}

}  // namespace kernels
