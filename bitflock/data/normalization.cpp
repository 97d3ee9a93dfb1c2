#include "bitflock/data/normalization.h"

#include <fmt/ranges.h>

namespace bitflock {
namespace {

using Numbers = std::vector<double>;

constexpr double kLevel = 1.0 / 255;

struct Row {
  std::string_view name;
  Numbers mean;  // one number, or those of red, green, blue and gray
  Numbers deviation;
};

const std::vector<Row>& rows() {
  static const std::vector<Row> all = {
      {"imagenet", {0.485, 0.456, 0.406, 0.449}, {0.229, 0.224, 0.225, 0.226}},
      {"unit", {0}, {1}},
      {"signed", {0.5}, {0.5}},
      {"raw", {0}, {kLevel}},
      {"caffe", {123.68 / 255, 116.779 / 255, 103.939 / 255, 0.45}, {kLevel}}};
  return all;
}

Numbers in_order(const Numbers& values, const std::string& channels) {
  if (values.size() == 1 || channels == "gray") return {values.back()};
  return channels == "rgb" ? Numbers{values[0], values[1], values[2]}
                           : Numbers{values[2], values[1], values[0]};
}

std::string spelled(const Numbers& values) { return fmt::format("[{}]", fmt::join(values, ",")); }

}  // namespace

Normalization Normalization::named(const std::string& name, const std::string& channels) {
  const Row& row = *std::ranges::find(rows(), name, &Row::name);
  return {name, channels, in_order(row.mean, channels), in_order(row.deviation, channels)};
}

std::string Normalization::words() const {
  const std::string scale = name.empty()
                                ? fmt::format("data.mean={:.4g} data.std={:.4g}",
                                              fmt::join(mean, ","), fmt::join(deviation, ","))
                                : "data.normalize=" + name;
  const bool is_implied = channels == "gray" || channels == (name == "caffe" ? "bgr" : "rgb");
  return is_implied ? scale : fmt::format("{} data.channels={}", scale, channels);
}

Preprocessing Normalization::applied_to(Preprocessing how) const {
  how.channels = channels;
  how.mean = mean;
  how.deviation = deviation;
  how.mean.resize(how.channel_count(), mean[0]);
  how.deviation.resize(how.channel_count(), deviation[0]);
  return how;
}

void Normalization::set(Settings& settings) const {
  settings.set("data.channels", channels);
  settings.set("data.mean", spelled(mean));
  settings.set("data.std", spelled(deviation));
}

std::vector<Normalization> usual_normalizations(const std::vector<std::string>& orders) {
  std::vector<Normalization> all;
  for (const Row& row : rows()) {
    for (const std::string& order : orders)
      all.push_back(Normalization::named(std::string(row.name), order));
  }
  if (orders[0] == "gray") all.push_back({"", "gray", {0.1307}, {0.3081}});  // MNIST's
  return all;
}

}  // namespace bitflock
