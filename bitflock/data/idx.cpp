#include "bitflock/data/idx.h"

#include <zlib.h>

#include <array>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr std::string_view kKind = "IDX file";
constexpr std::int64_t kMostSamples = 100000000;

class IdxFile {
 public:
  IdxFile(fs::path path, std::size_t rank) : path_(std::move(path)), header_size_(4 + 4 * rank) {
    const UsingFile use("reading", path_);
    const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path_.c_str(), "rb"), gzclose);
    if (!file) refuse("it cannot be opened");
    const std::string header = read(file.get(), header_size_);
    if (header.substr(0, 4) != std::string{0, 0, 8, static_cast<char>(rank)}) {
      refuse(fmt::format("it does not hold unsigned bytes in {} dimension(s)", rank));
    }
    double total = 1;
    for (std::size_t at = 4; at < header_size_; at += 4) {
      std::int64_t& size = sizes_.emplace_back(0);
      for (const char byte : header.substr(at, 4))
        size = size * 256 + static_cast<unsigned char>(byte);
      total *= static_cast<double>(size);
    }
    if (total == 0) refuse("it is empty");
    if (sizes_[0] > kMostSamples)
      refuse(fmt::format("it has {} samples, over the limit of {}", sizes_[0], kMostSamples));
    if (rank == 3) require_images_within_limit();
    if (gzdirect(file.get()) != 0) {
      if (total > static_cast<double>(fs::file_size(path_) - header_size_))
        refuse("the file is truncated");
      return;
    }
    if (total > kMaxFileBytes) refuse("it unpacks to more than 2 GiB; unpack it with gunzip");
    unpacked_ = read(file.get(), static_cast<std::size_t>(total));
    char beyond = 0;  // reading past the end makes zlib test the checksum
    if (gzread(file.get(), &beyond, 1) < 0) refuse("the file is damaged");
  }

  [[nodiscard]] std::int64_t size(std::size_t axis) const { return sizes_[axis]; }

  [[nodiscard]] std::string bytes(std::int64_t offset, std::int64_t count) const {
    return unpacked_.empty() ? read_file_part(path_, kKind, header_size_ + offset, count)
                             : unpacked_.substr(offset, count);
  }

 private:
  [[noreturn]] void refuse(std::string_view reason) const {
    throw InputError("cannot read {} '{}': {}", kKind, path_.string(), reason);
  }

  void require_images_within_limit() const {
    try {
      Image::require_within_limit(sizes_[1], sizes_[2]);
    } catch (const InputError& error) {
      refuse(error.what());
    }
  }

  // In pieces, so that a false size in the header claims no memory.
  std::string read(gzFile file, std::size_t count) const {
    std::string bytes;
    std::array<char, 1U << 16U> piece{};
    while (bytes.size() < count) {
      const int got = gzread(file, piece.data(),
                             static_cast<unsigned>(std::min(piece.size(), count - bytes.size())));
      if (got <= 0) refuse("the file is truncated or damaged");
      bytes.append(piece.data(), got);
    }
    return bytes;
  }

  fs::path path_;
  std::size_t header_size_;
  std::vector<std::int64_t> sizes_;
  std::string unpacked_;
};

class IdxImages : public ImageSource {
 public:
  explicit IdxImages(const fs::path& path) : file_(path, 3) {}
  [[nodiscard]] std::int64_t size() const override { return file_.size(0); }
  [[nodiscard]] Image load(std::int64_t index) const override {
    Image image = Image::blank(file_.size(1), file_.size(2), 1);
    const std::int64_t count = std::ssize(image.pixels);
    const std::string bytes = file_.bytes(index * count, count);
    image.pixels.assign(bytes.begin(), bytes.end());
    return image;
  }

 private:
  IdxFile file_;
};

}  // namespace

std::shared_ptr<const ImageSource> idx_images(const fs::path& path) {
  return std::make_shared<IdxImages>(path);
}

std::vector<std::int64_t> read_idx_labels(const fs::path& path) {
  const IdxFile file(path, 1);
  std::vector<std::int64_t> labels;
  for (const char byte : file.bytes(0, file.size(0)))
    labels.push_back(static_cast<unsigned char>(byte));
  return labels;
}

}  // namespace bitflock
