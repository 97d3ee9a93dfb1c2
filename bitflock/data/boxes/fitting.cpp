#include "bitflock/data/boxes/fitting.h"

#include <cmath>
#include <map>

#include "bitflock/base/error.h"
#include "bitflock/data/geometry.h"

namespace bitflock {
namespace {

constexpr Size kFractions = {1, 1};

// How the size that a label file states relates to its image's.
enum class Stated : std::uint8_t { same, as_stored, turned, other };

Stated stated_for(const LabelledImage& image) {
  const Size real = image.header.size;
  const Size declared = image.labels->declared.value_or(real);
  if (declared == real || declared == kFractions) return Stated::same;
  if (image.header.orientation.upright(declared) == real) return Stated::as_stored;
  return declared == Size{real.width, real.height} ? Stated::turned : Stated::other;
}

bool all_fit(const Objects& objects, Size size) {
  const Rect whole = Rect::of(size);
  return std::ranges::all_of(objects, [&](const Object& object) {
    return object.box.right <= 1.01 * whole.right + 1 &&
           object.box.bottom <= 1.01 * whole.bottom + 1;
  });
}

enum class Frame : std::uint8_t { unknown, declared, real };

Frame frame_by_itself(const LabelledImage& image) {
  const bool in_real = all_fit(image.labels->objects, image.header.size);
  if (in_real == all_fit(image.labels->objects, image.labels->declared.value_or(Size{})))
    return Frame::unknown;
  return in_real ? Frame::real : Frame::declared;
}

// Files that state another size than their images have. Either the images were resized after they
// were labelled, or the size is a template's. Files of one folder were made in the same way.
class Evidence {
 public:
  void add(const LabelledImage& image) {
    constexpr double kTelling = 0.8;  // areas that differ by less say little
    if (first_ == nullptr) first_ = &image;
    const Frame frame = frame_by_itself(image);
    ++files_[frame];
    const Rect real = Rect::of(image.header.size);
    const Rect declared = Rect::of(image.labels->declared.value_or(Size{}));
    keeps_shape_ =
        keeps_shape_ &&
        std::abs(declared.right * real.bottom / (declared.bottom * real.right) - 1) < 0.02;
    // Boxes that are measured in the larger size seldom all keep to the smaller.
    const double odds = std::log(declared.area() / real.area());
    if (frame == Frame::unknown && std::abs(odds) > kTelling)
      odds_of_real_ += odds * static_cast<double>(image.labels->objects.size());
  }

  /// Unknown if each file has to tell its own.
  Frame verdict(Stated stated) {
    const Frame frame = likely_frame(stated);
    // No scaling turns boxes that were drawn on the image in another orientation.
    const bool is_lost = stated == Stated::turned && frame != Frame::real;
    if (!is_lost && (frame != Frame::unknown || files_[Frame::unknown] == 0)) return frame;
    const Size declared = first_->labels->declared.value_or(Size{});
    throw InputError(
        "'{}' states a size of {}x{} for an image of {}x{}, and the boxes do not show how to fit "
        "them to it; correct the stated sizes, and the boxes with them if the images were resized "
        "or turned",
        first_->labels->file.string(), declared.width, declared.height, first_->header.size.width,
        first_->header.size.height);
  }

 private:
  Frame likely_frame(Stated stated) {
    constexpr double kSure = 7;  // a thousand to one
    constexpr std::int64_t kOutvoted = 20;
    const std::int64_t real = files_[Frame::real];
    const std::int64_t declared = files_[Frame::declared];
    const std::int64_t unknown = files_[Frame::unknown];
    // A few boxes overshoot in any dataset.
    if (real > kOutvoted * declared && 4 * real >= unknown) return Frame::real;
    if (declared > kOutvoted * real && 4 * declared >= unknown) return Frame::declared;
    if (real > 0 && declared > 0) return Frame::unknown;
    if (std::abs(odds_of_real_) > kSure) return odds_of_real_ > 0 ? Frame::real : Frame::declared;
    const bool is_plausible = declared > 0 || keeps_shape_ || stated == Stated::as_stored;
    return real == 0 && odds_of_real_ <= 0 && is_plausible ? Frame::declared : Frame::unknown;
  }

  const LabelledImage* first_ = nullptr;
  std::map<Frame, std::int64_t> files_;
  bool keeps_shape_ = true;
  double odds_of_real_ = 0;  // their logarithm
};

std::vector<Frame> frames_of(const std::vector<LabelledImage>& images,
                             std::vector<std::string>& notes) {
  std::map<std::pair<fs::path, Stated>, std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < images.size(); ++i) {
    const Stated stated = stated_for(images[i]);
    if (stated != Stated::same && !images[i].labels->objects.empty())
      groups[{images[i].labels->file.parent_path(), stated}].push_back(i);
  }
  std::vector<Frame> frames(images.size(), Frame::declared);
  std::map<Frame, std::vector<std::size_t>> decided;
  for (const auto& [key, members] : groups) {
    Evidence evidence;
    for (const std::size_t i : members) evidence.add(images[i]);
    const Frame frame = evidence.verdict(key.second);
    for (const std::size_t i : members) {
      frames[i] = frame == Frame::unknown ? frame_by_itself(images[i]) : frame;
      decided[frames[i]].push_back(i);
    }
  }
  for (const auto& [frame, members] : decided) {
    notes.push_back(
        fmt::format("the labels of {} image(s) state another size than it has, as in '{}'; {}",
                    members.size(), images[members.front()].labels->file.string(),
                    frame == Frame::real ? "their boxes fit the images as they are"
                                         : "their boxes are brought to the images' sizes"));
  }
  return frames;
}

Rect in_image(const Rect& box, const LabelledImage& image, Frame frame) {
  const Size real = image.header.size;
  const Size declared = frame == Frame::real ? real : image.labels->declared.value_or(real);
  if (frame == Frame::declared && stated_for(image) == Stated::as_stored)
    return image.header.orientation.upright(box, declared);
  return Framing{Rect::of(real), Rect::of(declared)}.to_image(box);
}

// Brings boxes into their images, and counts what that changes.
class Clipper {
 public:
  Objects clip(const LabelledImage& image, Frame frame) {
    // Labels are often rounded to a few digits.
    constexpr double kRounding = 0.01;
    const Rect whole = Rect::of(image.header.size);
    Objects objects;
    for (Object object : image.labels->objects) {
      const Rect box = in_image(object.box, image, frame);
      // Rounding errors would move the pixels of an outline that needs no scaling.
      if (image.labels->declared.value_or(image.header.size) != image.header.size)
        object.move_upright([&](const Rect& own) { return in_image(own, image, frame); });
      object.outline = clipped_to(object.outline, whole.grown(whole.right + whole.bottom));
      by_split_[image.split].add(box, whole, image.labels->file);
      object.box = box.within(whole);
      const bool clipped = box.within(whole.grown(kRounding)).area() < box.area();
      if (!object.box.empty()) objects.push_back(object);
      if (!object.box.empty() && !clipped) continue;
      ++(object.box.empty() ? dropped_ : clipped_);
      if (first_.empty()) first_ = image.labels->file;
    }
    return objects;
  }

  void require_form() const {
    for (const auto& [split, tally] : by_split_) {
      if (tally.are_most(tally.outside))
        throw InputError(
            "{} of {} boxes reach past their images or are empty, as in '{}', so the labels are "
            "not in their format's form: YOLO has the centre and size in fractions, COCO the top "
            "left corner and size in pixels, and Pascal VOC two corners in pixels",
            tally.outside, tally.boxes, tally.first.string());
      if (tally.are_most(tally.specks))
        throw InputError(
            "{} of {} boxes lie in their image's first pixel, as in '{}'; if they are fractions, "
            "multiply them by its width and height",
            tally.specks, tally.boxes, tally.first.string());
    }
  }

  [[nodiscard]] std::string warning() const {
    if (first_.empty()) return "";
    return fmt::format(
        "{} box(es) reached past their image and were clipped, and {} empty one(s) were dropped; "
        "the first is in '{}'",
        clipped_, dropped_, first_.string());
  }

 private:
  struct Tally {
    std::int64_t boxes = 0;
    std::int64_t outside = 0;
    std::int64_t specks = 0;
    fs::path first;

    void add(const Rect& box, const Rect& whole, const fs::path& file) {
      constexpr double kMostlyInside = 0.95;
      const bool is_outside =
          box.empty() || box.within(whole.grown(1)).area() < kMostlyInside * box.area();
      const bool is_speck = !is_outside && box.right < 2 && box.bottom < 2;
      ++boxes;
      outside += is_outside ? 1 : 0;
      specks += is_speck ? 1 : 0;
      if (first.empty() && (is_outside || is_speck)) first = file;
    }
    // One slip says nothing of the form.
    [[nodiscard]] bool are_most(std::int64_t count) const { return count > 1 && 2 * count > boxes; }
  };

  std::map<std::string, Tally> by_split_;
  std::int64_t clipped_ = 0;
  std::int64_t dropped_ = 0;
  fs::path first_;
};

}  // namespace

FittedBoxes fit_boxes(const std::vector<LabelledImage>& images) {
  FittedBoxes fitted;
  const std::vector<Frame> frames = frames_of(images, fitted.notes);
  Clipper clipper;
  for (std::size_t i = 0; i < images.size(); ++i)
    fitted.objects.push_back(clipper.clip(images[i], frames[i]));
  clipper.require_form();
  fitted.warning = clipper.warning();
  return fitted;
}

}  // namespace bitflock
