#include "bitflock/kernels/gather.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <utility>

namespace bitflock::kernels {

Gather::Axis Gather::Axis::forward(const Sweep& sweep) {
  Axis axis{.source = sweep.input,
            .results = sweep.output,
            .kernel = sweep.kernel,
            .source_step = sweep.stride,
            .before = sweep.pad,
            .padded = std::max(sweep.reach(), sweep.pad + sweep.input),
            .parts = {{0}}};
  for (std::int64_t tap = 0; tap < sweep.kernel; ++tap)
    axis.parts.front().taps.push_back({tap, tap * sweep.dilation});
  return axis;
}

Gather::Axis Gather::Axis::backward(const Sweep& sweep) {
  Axis axis{.source = sweep.output,
            .results = sweep.input,
            .kernel = sweep.kernel,
            .result_step = sweep.stride};
  std::int64_t end = sweep.output;
  for (std::int64_t first = 0; first < std::min(sweep.stride, sweep.input); ++first) {
    Part& part = axis.parts.emplace_back(Part{first});
    for (std::int64_t tap = sweep.kernel - 1; tap >= 0; --tap) {
      const std::int64_t distance = first + sweep.pad - tap * sweep.dilation;
      if (distance % sweep.stride != 0) continue;
      const std::int64_t offset = part.taps.emplace_back(Tap{tap, distance / sweep.stride}).offset;
      axis.before = std::max(axis.before, -offset);
      end = std::max(end, offset + divide_up(sweep.input - first, sweep.stride));
    }
  }
  for (Part& part : axis.parts) {
    for (Tap& tap : part.taps) tap.offset += axis.before;
  }
  axis.padded = axis.before + end;
  return axis;
}

Gather::Gather(Axis rows, Axis columns) : rows_(std::move(rows)), columns_(std::move(columns)) {}

Gather Gather::forward(const ConvShape& shape) {
  return {Axis::forward(shape.rows), Axis::forward(shape.columns)};
}

Gather Gather::backward(const ConvShape& shape) {
  return {Axis::backward(shape.rows), Axis::backward(shape.columns)};
}

Gather::Phase Gather::phase(const Axis::Part& down, const Axis::Part& across,
                            std::int64_t images) const {
  Phase phase;
  for (const Tap& row : down.taps) {
    for (const Tap& column : across.taps) {
      phase.taps.push_back({row.index * columns_.kernel + column.index,
                            row.offset * columns_.padded + column.offset});
    }
  }
  const std::int64_t height = divide_up(rows_.results - down.first, rows_.result_step);
  const std::int64_t width = divide_up(columns_.results - across.first, columns_.result_step);
  phase.places.resize(images * height * width);
  Place* place = phase.places.data();
  for (std::int64_t image = 0; image < images; ++image) {
    for (std::int64_t y = 0; y < height; ++y) {
      const std::int64_t source = (image * rows_.padded + y * rows_.source_step) * columns_.padded;
      const std::int64_t result =
          (image * rows_.results + down.first + y * rows_.result_step) * columns_.results;
      for (std::int64_t x = 0; x < width; ++x) {
        *place++ = {static_cast<std::int32_t>(source + x * columns_.source_step),
                    static_cast<std::int32_t>(result + across.first + x * columns_.result_step)};
      }
    }
  }
  return phase;
}

std::vector<Gather::Phase> Gather::phases(std::int64_t images) const {
  if (images * std::max(padded_pixels(), result_pixels()) >
      std::numeric_limits<std::int32_t>::max())
    throw std::length_error("its images have over 2^31 pixels");
  std::vector<Phase> all;
  for (const Axis::Part& down : rows_.parts) {
    for (const Axis::Part& across : columns_.parts) all.push_back(phase(down, across, images));
  }
  return all;
}

Buffer<std::byte> Gather::padded_room(std::int64_t images, std::int64_t pixel_bytes,
                                      int fill) const {
  const std::int64_t size = images * padded_pixels() * pixel_bytes + kCacheLine;
  Buffer<std::byte> room = allocate<std::byte>(size);
  std::int64_t filled = 0;
  for (std::int64_t image = 0; image < images; ++image) {
    for (std::int64_t row = 0; row < rows_.source; ++row) {
      const std::int64_t start = padded_row(image, row) * pixel_bytes;
      std::memset(&room[filled], fill, start - filled);
      filled = start + columns_.source * pixel_bytes;
    }
  }
  std::memset(&room[filled], fill, size - filled);
  return room;
}

void Gather::pad(const void* source, std::int64_t images, std::int64_t pixel_bytes,
                 std::byte* room) const {
  const std::int64_t row_bytes = columns_.source * pixel_bytes;
  const auto* from = static_cast<const std::byte*>(source);
  for (std::int64_t image = 0; image < images; ++image) {
    for (std::int64_t row = 0; row < rows_.source; ++row, from += row_bytes)
      std::memcpy(room + padded_row(image, row) * pixel_bytes, from, row_bytes);
  }
}

}  // namespace bitflock::kernels
