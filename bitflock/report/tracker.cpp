#include "bitflock/report/tracker.h"

#include <tensorboard.pb.h>
#include <yaml-cpp/binary.h>

#include <bit>

namespace bitflock {
namespace {

template <class Number>
std::string bytes_of(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// Castagnoli's CRC, rotated and offset as TFRecord files have it.
std::string checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ (0x82f63b78U * (crc & 1U));
  }
  return bytes_of<std::uint32_t>(std::rotr(~crc, 15) + 0xa282ead8U);
}

void add_scalar(tensorboard::Event& event, const std::string& tag, double number) {
  tensorboard::Value& value = *event.mutable_summary()->add_value();
  value.set_tag(tag);
  value.set_simple_value(static_cast<float>(number));
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

void Tracker::begin(const fs::path& folder, std::int64_t step) {
  std::error_code shows_when_writing;
  fs::create_directory(folder, shows_when_writing);
  // Readers take the files in the order of their names.
  file_ = folder / fmt::format("events.out.tfevents.{:.3f}.bitflock", seconds_now());
  tensorboard::Event version;
  version.set_file_version("brain.Event:2");
  add_event(0, version);
  tensorboard::Event start;
  start.mutable_session_log()->set_status(tensorboard::SessionLog::START);
  add_event(step + 1, start);
}

void Tracker::add_step(std::int64_t step, const StepRecord& record) {
  tensorboard::Event event;
  add_scalar(event, "train/loss", record.loss);
  add_scalar(event, "train/lr", record.rate);
  for (const auto& [name, value] : record.figures) add_scalar(event, "train/" + name, value);
  add_scalar(event, "train/images_per_second", static_cast<double>(record.images) / record.seconds);
  add_event(step, event);
}

void Tracker::add_scores(std::int64_t step, const Outcome& outcome) {
  tensorboard::Event event;
  add_scalar(event, "after/size_bytes", static_cast<double>(outcome.size_bytes));
  add_scalar(event, "before/size_bytes", static_cast<double>(outcome.baseline_size_bytes));
  for (const auto& [group, metrics] :
       {std::pair{"before/", &outcome.baseline}, {"after/", &outcome.metrics}}) {
    for (const auto& [name, value] : *metrics) {
      if (name.find(kOfClass) == std::string::npos) add_scalar(event, group + name, value);
    }
  }
  add_event(step, event);
}

void Tracker::add_samples(std::int64_t step, const Json& findings) {
  tensorboard::Event event;
  for (int number = 0; const Json& picture : findings.value("samples", Json::array())) {
    if (picture.value("is_original", false)) continue;
    const std::vector<unsigned char> file = YAML::DecodeBase64(picture.at("base64"));
    tensorboard::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(fmt::format("samples/{:02}", ++number));
    tensorboard::Image& image = *value.mutable_image();
    image.set_height(picture.at("height"));
    image.set_width(picture.at("width"));
    image.set_colorspace(3);
    image.set_encoded_image_string(file.data(), file.size());
  }
  if (event.has_summary()) add_event(step, event);
}

void Tracker::add_event(std::int64_t step, tensorboard::Event& content) {
  if (file_.empty()) return;
  content.set_wall_time(seconds_now());
  content.set_step(step);
  const std::string event = content.SerializeAsString();
  const std::string length = bytes_of<std::uint64_t>(event.size());
  try {
    append_to_file(file_, length + checksum(length) + event + checksum(event));
  } catch (const Error& error) {
    file_.clear();
    progress_.note(fmt::format("warning: the run goes on without TensorBoard: {}", error.what()));
  }
}

}  // namespace bitflock
