#include "bitflock/data/maps/masks.h"

#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/class_names.h"
#include "bitflock/data/image_source.h"
#include "bitflock/data/tiff.h"

namespace bitflock {
namespace {

using Values = std::set<std::uint32_t>;

constexpr std::uint32_t kWhite = 255;
constexpr std::int64_t kMiddle = 128;
constexpr std::size_t kMostClasses = 1000;

Values values_in(const Raster& raster) {
  Values values;
  for (std::size_t i = 0; i < raster.values.size(); ++i) {
    if (i == 0 || raster.values[i] != raster.values[i - 1]) values.insert(raster.values[i]);
  }
  return values;
}

bool is_gray(std::uint32_t colour) { return colour == (colour & 255U) * 0x010101; }

bool has_label_ids(const std::string& path) {
  return lower_case(fs::path(path).stem().native()).ends_with("_labelids");
}

bool is_cityscapes(const std::string& path) {
  return has_label_ids(path) ||
         lower_case(fs::path(path).stem().native()).ends_with("_labeltrainids");
}

std::optional<std::int64_t> voc_number(std::uint32_t colour) {
  for (std::uint32_t number = 0; number <= kWhite; ++number) {
    if (voc_colour(number) == colour) return number;
  }
  return std::nullopt;
}

// How a file's values stand for numbers. Colours go by the table, else as grays, else as in VOC.
class Numbering {
 public:
  Numbering(const Raster& mask, const Values& values, const ClassTable& table)
      : mask_(mask), colours_(table.colours) {
    const bool table_is_gray = std::ranges::all_of(colours_, is_gray);
    by_table_ = (mask.is_colour || !mask.palette.empty() || table_is_gray) &&
                std::ranges::all_of(
                    values, [&](std::uint32_t value) { return place_of(value).has_value(); });
    all_gray_ = mask.is_colour && std::ranges::all_of(values, is_gray);
  }

  [[nodiscard]] std::optional<std::int64_t> of(std::uint32_t value) const {
    if (by_table_) return place_of(value);
    if (!mask_.is_colour) return value;
    if (all_gray_) return value & 255U;
    return colours_.empty() ? voc_number(value) : place_of(value);
  }

 private:
  [[nodiscard]] std::optional<std::int64_t> place_of(std::uint32_t value) const {
    if (value < mask_.palette.size()) {
      value = mask_.palette[value];
    } else if (!mask_.is_colour) {
      value *= 0x010101;
    }
    const auto found = std::ranges::find(colours_, value);
    return found == colours_.end() ? std::nullopt : std::optional(found - colours_.begin());
  }

  const Raster& mask_;
  const std::vector<std::uint32_t>& colours_;
  bool by_table_;
  bool all_gray_;
};

struct Survey {
  std::map<std::int64_t, std::string> numbers;  // each with a file that has it
  Values colours;
  bool has_other_colours = false;  // than Pascal VOC's
  std::int64_t gray_pixels = 0;    // between black and white
  std::int64_t flat_pixels = 0;    // of those, the ones like their neighbours

  Survey(const std::vector<std::string>& files, const ClassTable& table) {
    constexpr std::int64_t kVocClasses = 21;
    for (const std::string& file : files) {
      const Raster mask = read_raster(file);
      const Values values = values_in(mask);
      if (values.size() > kMostClasses)
        throw InputError("mask '{}' has over {} different values, so it is no mask of classes",
                         file, kMostClasses);
      const Numbering numbering(mask, values, table);
      for (const std::uint32_t value : values) {
        const std::optional<std::int64_t> number = numbering.of(value);
        if (number) numbers.try_emplace(*number, file);
        if (!mask.is_colour) continue;
        colours.insert(value);
        has_other_colours |=
            !number || (!is_gray(value) && *number >= kVocClasses && *number != kWhite);
      }
      count_grays(mask, numbering);
    }
  }

  void count_grays(const Raster& mask, const Numbering& numbering) {
    if (!numbers.contains(kWhite) || has_other_colours) return;
    const std::size_t width = mask.size.width;
    std::optional<std::int64_t> number;
    for (std::size_t i = width; i < mask.values.size(); ++i) {
      const std::uint32_t value = mask.values[i];
      if (i == width || value != mask.values[i - 1]) number = numbering.of(value);
      if (number == 0 || number == kWhite) continue;
      ++gray_pixels;
      flat_pixels += value == mask.values[i - 1] && value == mask.values[i - width] ? 1 : 0;
    }
  }

  // Classes fill areas, while the grays that blurring leaves are thin, and both dark and light.
  [[nodiscard]] bool has_soft_edges() const {
    const auto has_between = [&](std::int64_t low, std::int64_t high) {
      return numbers.upper_bound(low) != numbers.lower_bound(high);
    };
    return numbers.contains(0) && has_between(1, kMiddle) && has_between(kMiddle, kWhite) &&
           numbers.rbegin()->first == kWhite && 2 * flat_pixels < gray_pixels;
  }
};

bool means_unlabelled(const std::string& name) {
  const std::string word = lower_case(name);
  return word == "void" || word == "unlabelled" || word == "unlabeled" || word == "ignore";
}

ClassTable table_from(const Survey& survey, const MaskCoding& coding) {
  std::vector<std::string> names;
  if (survey.has_other_colours) {
    for (const std::uint32_t colour : survey.colours)
      names.push_back(fmt::format("#{:06x}", colour));
  } else {
    std::int64_t count = 2;
    for (const auto& [number, file] : survey.numbers) {
      if (std::ranges::count(coding.ignored, number) > 0 || coding.binary) continue;
      if (number >= std::int64_t{kMostClasses})
        throw InputError(
            "mask '{}' has label {}, over the limit of {} classes; if it marks pixels to leave "
            "out, give data.ignore={}",
            file, number, kMostClasses, number);
      count = std::max(count, number + 1);
    }
    constexpr std::int64_t kSparse = 16;
    if (count > kSparse * std::ssize(survey.numbers) && survey.numbers.contains(0))
      throw InputError(
          "the masks have only the values {}, which look like gray levels and not like the numbers "
          "of {} classes; list each class with its gray in classes.txt, as in 'road {} {} {}'",
          fmt::join(survey.numbers | std::views::keys, ", "), count, count - 1, count - 1,
          count - 1);
    names = numbered_names(count);
  }
  if (names.size() > kMostClasses)
    throw InputError("the masks have {} colours, over the limit of {} classes", names.size(),
                     kMostClasses);
  return ClassTable::named(names);
}

// Masks count from 1 if they have one number too many at the top, and no use for 0.
bool counts_from_one(const FileList& masks, const MaskCoding& coding) {
  const std::int64_t top = std::ssize(coding.table.names);
  const auto is_ignored = [&](std::int64_t number) {
    return std::ranges::count(coding.ignored, number) > 0;
  };
  if (coding.binary || is_ignored(top) || means_unlabelled(coding.table.names[0])) return false;
  constexpr std::size_t kLooks = 200;
  bool has_top = false;
  for (const std::string& file : some_of(masks, kLooks)) {
    if (has_label_ids(file)) return false;
    const Survey survey({file}, coding.table);
    if (survey.numbers.contains(0) && !is_ignored(0)) return false;
    has_top |= survey.numbers.contains(top);
    if (has_top && is_ignored(0)) break;
  }
  return has_top;
}

[[noreturn]] void refuse_number(std::int64_t number, const MaskCoding& coding, std::size_t unknown,
                                const std::string& path) {
  const std::int64_t count = std::ssize(coding.table.names);
  std::string advice = fmt::format("if it marks pixels to leave out, give data.ignore={}", number);
  if (number == count)
    advice += ", and if the classes start at 1 and 0 marks such pixels, data.ignore=0";
  if (unknown > 1)
    advice = fmt::format(
        "it has {} such values: resize masks by the nearest pixel and not smoothly, list gray "
        "levels with their classes in classes.txt, or name all to leave out in data.ignore",
        unknown);
  throw InputError("mask '{}' has label {}, but the classes are {} to {}; {}", path, number,
                   coding.first, coding.first + count - 1, advice);
}

// Upright, and without a ground behind it.
Image picture_in(const std::string& bytes, const std::string& path) {
  const ImageHeader header = header_of_file(path);
  try {
    if (format_of(bytes) == ImageFormat::tiff) return TiffFile(path, kWhite).read_upright();
    const Image image = header.orientation.upright(decode_webp(bytes));
    return image.channels == 4 ? without_alpha(image) : image;
  } catch (const InputError& error) {
    refuse_image(path, error.what());
  }
}

}  // namespace

Raster read_raster(const std::string& path) {
  const UsingFile use("reading", path);
  const std::string bytes = read_file(path, "image");
  const ImageFormat format = format_of(bytes);
  if (format == ImageFormat::png || format == ImageFormat::bmp) {
    try {
      return format == ImageFormat::png ? decode_png_raster(bytes) : decode_bmp_raster(bytes);
    } catch (const InputError& error) {
      refuse_image(path, error.what());
    }
  }
  if (format == ImageFormat::jpeg)
    throw InputError(
        "'{}' is a JPEG file, which blurs the values of a mask or depth map; save it as PNG", path);
  const Image image = picture_in(bytes, path);
  Raster raster{image.size(), std::vector<std::uint32_t>(image.height * image.width),
                image.channels == 3};
  for (std::size_t i = 0; i < image.pixels.size(); ++i) {
    std::uint32_t& value = raster.values[i / image.channels];
    value = value << 8U | image.pixels[i];
  }
  return raster;
}

std::vector<std::string> some_of(const FileList& files, std::size_t most) {
  std::vector<std::size_t> there;
  for (std::size_t index = 0; index < files.size(); ++index) {
    if (!files[index].empty()) there.push_back(index);
  }
  std::vector<std::string> some;
  const std::size_t count = std::min(most, there.size());
  for (std::size_t i = 0; i < count; ++i) some.push_back(files[there[i * there.size() / count]]);
  return some;
}

MaskCoding MaskCoding::of(const FileList& masks, ClassTable table, std::int64_t model_classes,
                          const std::optional<std::vector<std::int64_t>>& ignored) {
  constexpr std::size_t kToCount = 2000;
  constexpr std::size_t kToTellBinary = 200;
  MaskCoding coding{std::move(table), ignored.value_or(std::vector<std::int64_t>{})};
  std::vector<std::string>& names = coding.table.names;
  if (const auto first = some_of(masks, 1);
      names.empty() && !first.empty() && is_cityscapes(first[0]))
    coding.table = ClassTable::cityscapes();
  const auto is_ignored = [&](std::int64_t number) {
    return std::ranges::count(coding.ignored, number) > 0;
  };
  for (std::int64_t number = 0; number < std::ssize(names) && !ignored; ++number) {
    if (means_unlabelled(names[number])) coding.ignored.push_back(number);
  }
  while (std::ssize(names) > model_classes && is_ignored(std::ssize(names) - 1)) names.pop_back();
  if (model_classes > 0 && std::ssize(names) == model_classes + 1 && is_ignored(0)) {
    names.erase(names.begin());
    coding.first = 1;
  }
  if (names.empty()) names = numbered_names(model_classes);

  std::optional<Survey> survey;
  if (names.size() <= 2 && coding.first == 0) {
    survey.emplace(some_of(masks, names.empty() ? kToCount : kToTellBinary), coding.table);
    coding.is_soft = !is_ignored(kWhite) && survey->has_soft_edges();
    coding.binary =
        !is_ignored(kWhite) && std::ranges::all_of(survey->numbers, [&](const auto& entry) {
          return entry.first == 0 || entry.first == kWhite || is_ignored(entry.first);
        });
    coding.binary |= coding.is_soft;
  }
  if (!ignored && !coding.binary && names.size() <= kWhite) coding.ignored.push_back(kUsualIgnored);
  if (names.empty() && survey) {
    coding.table = table_from(*survey, coding);
  } else if (coding.first == 0 && counts_from_one(masks, coding)) {
    coding.first = 1;
  }
  return coding;
}

namespace {

std::int64_t label_of(std::int64_t number, const MaskCoding& coding, bool label_ids) {
  std::int64_t label = coding.binary && number == kWhite ? 1 : number;
  if (coding.is_soft && number <= kWhite) label = number >= kMiddle ? 1 : 0;
  return label_ids ? cityscapes_train_id(label) : label;
}

}  // namespace

std::vector<float> MaskCoding::classes_in(const Raster& mask, const std::string& path) const {
  const Values values = values_in(mask);
  const Numbering numbering(mask, values, table);
  const bool label_ids =
      has_label_ids(path) && table.names.size() == ClassTable::cityscapes().names.size();
  std::map<std::uint32_t, float> classes;
  std::vector<std::int64_t> unknown;
  for (const std::uint32_t value : values) {
    const std::optional<std::int64_t> number = numbering.of(value);
    if (!number)
      throw InputError(
          "mask '{}' has the colour {},{},{}, which is no class's; list each class's name and "
          "colour in classes.txt",
          path, value >> 16U, value >> 8U & 255U, value & 255U);
    const std::int64_t label = label_of(*number, *this, label_ids);
    if (label == kIgnored || std::ranges::count(ignored, is_soft ? *number : label) > 0) {
      classes[value] = kIgnored;
    } else if (label < first || label - first >= std::ssize(table.names)) {
      unknown.push_back(label);
    } else {
      classes[value] = static_cast<float>(outputs.empty() ? label - first : outputs[label - first]);
    }
  }
  if (!unknown.empty()) refuse_number(unknown[0], *this, unknown.size(), path);
  std::vector<float> pixels(mask.values.size());
  for (std::size_t i = 0; i < pixels.size(); ++i)
    pixels[i] =
        i > 0 && mask.values[i] == mask.values[i - 1] ? pixels[i - 1] : classes[mask.values[i]];
  return pixels;
}

}  // namespace bitflock
