// What both forms of Winograd's convolution share: the output's square patches, and transforms along their two axes.
#pragma once

#include "cpu/stencil.h"

namespace sb {

// Applies a transform along both axes. Elements come from get(index) and go to put(index, value), row-major.
template <int From, int To, void (*Transform)(const Vec (&)[From], Vec (&)[To]), class Get, class Put>
SB_INLINE void transform(Get get, Put put) {
  Vec half[From][To];
  SB_UNROLLED_FOR (int i = 0; i < From; ++i) {
    Vec row[From];
    SB_UNROLLED_FOR (int j = 0; j < From; ++j) row[j] = get(i * From + j);
    Transform(row, half[i]);
  }
  SB_UNROLLED_FOR (int j = 0; j < To; ++j) {
    Vec column[From], result[To];
    SB_UNROLLED_FOR (int i = 0; i < From; ++i) column[i] = half[i][j];
    Transform(column, result);
    SB_UNROLLED_FOR (int i = 0; i < To; ++i) put(i * To + j, result[i]);
  }
}

inline bool is_plain_3x3(const Stencil& s) {
  return s.taps.size() == 9 && s.reach_y() == 3 && s.reach_x() == 3 &&
         s.y_stride * s.x_stride * s.y_spacing * s.x_spacing == 1;
}

// The Side×Side patches of an output, numbered through all its images.
template <Index Side>
struct PatchesOf {
  Index across, per_image, count;
  struct Place {
    Index image, y, x;
  };

  PatchesOf(Index images, const Stencil& s)
      : across(ceil_div(s.width, Side)), per_image(across * ceil_div(s.height, Side)), count(images * per_image) {}
  Place place(Index patch) const {
    return {patch / per_image, patch % per_image / across * Side, patch % across * Side};
  }
  // The pixels of a map, in whole rows, that a block of patches reads or writes, and an earlier block did not.
  Range fresh_pixels(Shape map, Range block, Index dy) const {
    if (block.begin >= count) return {0, 0};
    const auto row_of = [&](Index patch) {
      const Place first = place(round_up(patch, across));
      return std::min(map.n * map.h, first.image * map.h + std::max<Index>(0, first.y + dy));
    };
    return {row_of(block.begin) * map.w, row_of(block.end) * map.w};
  }
};

// Finds the Size×Size pixels from (top, left) on, with `zeros` for those outside the map.
template <int Size, class T>
SB_INLINE void find_pixels(const Image<T>& map, Index image, Index top, Index left, const T* zeros, const T** pixels) {
  const T* const first = map.at(image, top, left);
  SB_UNROLLED_FOR (int i = 0; i < Size; ++i) {
    const size_t width = size_t(top + i) < size_t(map.h) ? map.w : 0;
    SB_UNROLLED_FOR (int j = 0; j < Size; ++j)
      pixels[i * Size + j] = size_t(left + j) < width ? first + (i * map.w + j) * map.pitch : zeros;
  }
}

}  // namespace sb
