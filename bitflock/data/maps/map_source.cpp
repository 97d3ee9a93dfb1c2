#include "bitflock/data/maps/map_source.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

void require_proportions(const std::string& path, Size own, Size image) {
  // Either may have been rounded when it was scaled.
  if (std::abs(own.height * image.width - own.width * image.height) <=
      own.longest() + image.longest())
    return;
  throw InputError("'{}' is {} x {} pixels, which does not fit its image's {} x {}", path,
                   own.width, own.height, image.width, image.height);
}

std::vector<float> depths_in(const Raster& raster, const std::string& path, double scale) {
  if (raster.is_colour || !raster.palette.empty() ||
      read_file_part(path, "image", 0, 4) != "\x89PNG")
    throw InputError("depth map '{}' must be a gray PNG file, of 16 or 8 bits", path);
  std::vector<float> depths;
  depths.reserve(raster.values.size());
  for (const std::uint32_t value : raster.values)
    depths.push_back(value == 0 ? -1 : static_cast<float>(value / scale));
  return depths;
}

}  // namespace

at::Tensor MapFiles::load(std::int64_t index, Size image, std::optional<Size> wanted) const {
  const std::string path = files[index];
  if (kind == MapKind::image) {
    Image target = image_files(FileList({path}), reading)->load(0);
    require_proportions(path, target.size(), image);
    target = channels == "gray" ? to_gray(std::move(target)) : to_rgb(std::move(target));
    if (wanted) target = resize(std::move(target), *wanted);
    const at::Tensor pixels =
        at::from_blob(target.pixels.data(), {target.height, target.width, target.channels},
                      at::kByte)
            .permute({2, 0, 1})
            .to(at::kFloat)
            .div_(255)
            .contiguous();
    return channels == "bgr" ? pixels.flip(0) : pixels;
  }
  const Raster raster = read_raster(path);
  require_proportions(path, raster.size, image);
  return at::tensor(kind == MapKind::depth ? depths_in(raster, path, depth_scale)
                                           : coding.classes_in(raster, path))
      .view({1, raster.size.height, raster.size.width});
}

double MapFiles::mean_depth() const {
  constexpr std::size_t kFiles = 32;
  double sum = 0;
  double count = 0;
  for (const std::string& path : some_of(files, kFiles)) {
    for (const float depth : depths_in(read_raster(path), path, depth_scale)) {
      sum += std::max(depth, 0.0F);
      count += depth > 0 ? 1 : 0;
    }
  }
  return count > 0 ? sum / count : 1;
}

std::vector<double> MapFiles::class_counts(std::int64_t classes) const {
  constexpr std::size_t kFiles = 500;
  std::vector<double> counts(classes);
  for (const std::string& path : some_of(files, kFiles)) {
    for (const float label : coding.classes_in(read_raster(path), path)) {
      if (label >= 0) ++counts[static_cast<std::size_t>(label)];
    }
  }
  return counts;
}

}  // namespace bitflock
