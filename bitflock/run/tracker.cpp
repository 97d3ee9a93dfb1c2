// The messages are those of TensorFlow's event.proto and summary.proto, of which so few fields are
// needed that they are spelled out here.

#include "bitflock/run/tracker.h"

#include <yaml-cpp/binary.h>

#include <bit>
#include <chrono>

namespace bitflock {
namespace {

enum EventField : std::uint8_t {
  kTime = 1,
  kStep = 2,
  kFileVersion = 3,
  kSummary = 5,
  kSessionLog = 7
};
enum ValueField : std::uint8_t { kTag = 1, kScalar = 2, kImage = 4 };
enum ImageField : std::uint8_t { kHeight = 1, kWidth, kChannels, kEncoded };

template <class Number>
std::string bytes_of(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

std::string field(unsigned number, std::int64_t value) {
  return varint(8UL * number) + varint(value);
}
std::string field(unsigned number, double value) {
  return varint(8UL * number + 1) + bytes_of(value);
}
std::string field(unsigned number, float value) {
  return varint(8UL * number + 5) + bytes_of(value);
}
std::string field(unsigned number, const std::string& bytes) {
  return varint(8UL * number + 2) + varint(bytes.size()) + bytes;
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

std::string summary_value(const std::string& tag, const std::string& content) {
  return field(1, field(kTag, tag) + content);
}

std::string scalar(const std::string& tag, double value) {
  return summary_value(tag, field(kScalar, static_cast<float>(value)));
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
  add_event(0, field(kFileVersion, std::string("brain.Event:2")));
  constexpr std::int64_t kStart = 1;
  add_event(step + 1, field(kSessionLog, field(1, kStart)));
}

void Tracker::add_step(std::int64_t step, const StepRecord& record) {
  add_event(step,
            field(kSummary, scalar("train/loss", record.loss) + scalar("train/lr", record.rate) +
                                scalar("train/images_per_second",
                                       static_cast<double>(record.images) / record.seconds)));
}

void Tracker::add_scores(std::int64_t step, const Outcome& outcome) {
  std::string values =
      scalar("after/size_bytes", static_cast<double>(outcome.size_bytes)) +
      scalar("before/size_bytes", static_cast<double>(outcome.baseline_size_bytes));
  for (const auto& [group, metrics] :
       {std::pair{"before/", &outcome.baseline}, {"after/", &outcome.metrics}}) {
    for (const auto& [name, value] : *metrics) {
      if (name.find(kOfClass) == std::string::npos) values += scalar(group + name, value);
    }
  }
  add_event(step, field(kSummary, values));
}

void Tracker::add_samples(std::int64_t step, const Json& findings) {
  std::string values;
  for (int number = 0; const Json& picture : findings.value("samples", Json::array())) {
    const std::vector<unsigned char> file = YAML::DecodeBase64(picture.at("base64"));
    values +=
        summary_value(fmt::format("samples/{:02}", ++number),
                      field(kImage, field(kHeight, picture.at("height").get<std::int64_t>()) +
                                        field(kWidth, picture.at("width").get<std::int64_t>()) +
                                        field(kChannels, std::int64_t{3}) +
                                        field(kEncoded, std::string(file.begin(), file.end()))));
  }
  if (!values.empty()) add_event(step, field(kSummary, values));
}

void Tracker::add_event(std::int64_t step, const std::string& content) {
  if (file_.empty()) return;
  const std::string event = field(kTime, seconds_now()) + field(kStep, step) + content;
  const std::string length = bytes_of<std::uint64_t>(event.size());
  try {
    append_to_file(file_, length + checksum(length) + event + checksum(event));
  } catch (const Error& error) {
    file_.clear();
    progress_.note(fmt::format("warning: the run goes on without TensorBoard: {}", error.what()));
  }
}

}  // namespace bitflock
