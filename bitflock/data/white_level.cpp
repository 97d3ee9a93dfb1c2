#include "bitflock/data/white_level.h"

#include <bit>
#include <cmath>
#include <tuple>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/files.h"
#include "bitflock/base/text.h"
#include "bitflock/data/tiff.h"

namespace bitflock {
namespace {

constexpr std::size_t kHeaders = 1000;
constexpr std::size_t kDecoded = 16;

template <class List>
std::vector<std::string> spread(const List& files, std::size_t most) {
  std::vector<std::string> some;
  const std::size_t count = std::min(most, files.size());
  for (std::size_t i = 0; i < count; ++i) some.push_back(files[i * files.size() / count]);
  return some;
}

// Here and below, a damaged file is passed over. It is named when its turn comes to be decoded.
bool is_deep(const std::string& path) {
  const std::string extension = lower_case(fs::path(path).extension().native());
  if (extension.starts_with(".j") || extension == ".webp" || extension == ".bmp") return false;
  const UsingFile use("reading", path);
  try {
    const std::string start = read_file_part(path, "image", 0, 25);
    if (format_of(start) == ImageFormat::png) return start.back() == 16;
    return TiffFile::starts_file(start) && TiffFile(path, 0).is_deep();
  } catch (const InputError&) {
    return false;
  }
}

std::optional<DeepSamples> samples_of(const std::string& path) {
  const UsingFile use("reading", path);
  try {
    return TiffFile::starts_file(read_file_part(path, "image", 0, 4))
               ? TiffFile(path, 0).some_samples()
               : some_png_samples(read_file(path, "image"));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

float quantile(std::vector<float>& values, double share) {
  const auto place = values.begin() + std::lround(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, place);
  return *place;
}

// The files of one type that state the same.
struct Kind {
  std::string file;
  double highest;
  double white;
  std::optional<double> stated;
  std::vector<float> brights;  // of each image, but for its outliers
  std::vector<float> darks;
  float peak = 0;

  [[nodiscard]] bool is_float() const { return highest == 1; }

  void add(std::vector<float> values) {
    const auto is_top = [&](float value) { return !is_float() && value == highest; };
    const bool has_top = std::ranges::any_of(values, is_top);
    // Black is the same at any scale, and the extremes often stand for missing data.
    std::erase_if(values, [&](float value) {
      return value == 0 || is_top(value) || !std::isfinite(value) || value < -9000;
    });
    if (values.empty() && !has_top) return;
    if (values.empty()) values = {static_cast<float>(highest)};
    brights.push_back(quantile(values, 0.99));
    darks.push_back(quantile(values, 0.01));
    peak = std::max(peak, std::ranges::max(values));
  }

  /// The white level, and why.
  std::pair<double, std::string> judge() {
    if (brights.empty()) return {white, "they are black"};
    const double bright = quantile(brights, 0.75);
    if (is_float()) {
      constexpr double kOvershoot = 0.1;
      if (bright <= 1 + kOvershoot && quantile(darks, 0.25) >= -kOvershoot)
        return {1, "their floats lie within 0 to 1"};
    } else if (stated && peak <= *stated) {
      return {*stated, "the files say so"};
    } else if (bright > 16383 || (stated && bright > *stated && white == highest)) {
      // No sensor has 15 bits. A PNG file should have its stated bits scaled up to all 16.
      return {highest, "they use all 16 bits"};
    }
    refuse();
  }

  [[noreturn]] void refuse() {
    const float top = std::ranges::max(brights);
    const auto whole = static_cast<std::uint32_t>(std::clamp(top, 255.0F, 1e9F));
    throw InputError(
        "'{}' is {} image, and the values of such images here {} {:g}, so what is white is "
        "unknown; give it, such as data.white={}{}",
        file, is_float() ? "a float" : "a 16-bit",
        is_float() ? fmt::format("run from {:g} to", std::ranges::min(darks)) : "reach only", peak,
        top <= 1 ? 1 : std::bit_ceil(whole + 1) - 1,
        is_float() ? ", or give .npy arrays, which are fed as they are"
                   : fmt::format(", or data.white={:g} if they are just dark", highest));
  }
};

}  // namespace

void settle_white(const FileList& images, Settings& settings, Progress& progress) {
  if (settings.has("data.white")) return;
  std::vector<std::string> deep = spread(images, kHeaders);
  std::erase_if(deep, std::not_fn(is_deep));
  std::map<std::tuple<double, double, std::optional<double>>, Kind> kinds;
  for (const std::string& file : spread(deep, kDecoded)) {
    std::optional<DeepSamples> samples = samples_of(file);
    if (!samples) continue;
    auto& [values, highest, white, stated] = *samples;
    kinds.try_emplace({highest, white, stated}, Kind{file, highest, white, stated})
        .first->second.add(std::move(values));
  }
  std::map<double, std::string> reasons;
  Kind* misread = nullptr;  // without the setting
  for (auto& [key, kind] : kinds) {
    const auto [white, reason] = kind.judge();
    reasons.emplace(white, reason);
    if (white != kind.white) misread = &kind;
  }
  if (misread != nullptr && reasons.size() > 1) misread->refuse();
  if (reasons.empty()) return;
  const auto& [white, reason] = *reasons.rbegin();
  if (misread != nullptr) settings.fill("data.white", fmt::format("{}", white));
  progress.note(fmt::format("white: {:g} in images of over 8 bits, since {}", white, reason));
}

}  // namespace bitflock
