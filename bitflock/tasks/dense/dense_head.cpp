#include "bitflock/tasks/dense/dense_head.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/upsample_bilinear2d.h>

#include <cctype>

#include "bitflock/base/text.h"

namespace bitflock {
namespace {

bool has_proportions(Size own, Size input) {
  constexpr std::int64_t kCoarsest = 32;
  return std::min(own.height, own.width) > 1 && own.height * kCoarsest >= input.height &&
         std::abs(own.height * input.width - own.width * input.height) <= input.longest();
}

}  // namespace

std::optional<DenseHead> DenseHead::of(const Graph& graph, const std::string& output,
                                       const at::Tensor& values, Size input, bool input_is_nhwc) {
  if (!values.is_floating_point() || values.dim() < 3 || values.dim() > 4 || values.size(0) != 1)
    return std::nullopt;
  std::optional<DenseHead> best;
  for (const bool channels_last : {input_is_nhwc, !input_is_nhwc}) {
    DenseHead head{.input = input, .channels_last = channels_last};
    const at::Tensor maps = head.maps(values);
    head.channels = maps.size(1);
    head.size = {maps.size(2), maps.size(3)};
    head.probabilities = final_activation(graph, output) != nullptr;
    if (has_proportions(head.size, input) && !best) best = head;
  }
  return best;
}

DenseHead DenseHead::parse(const std::string& entry) {
  const Names parts = split(entry, "=");
  const std::optional<MapKind> kind = map_kind_named(parts.back());
  const auto is_letter = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
  };
  if (parts.size() > 2 || !kind || parts[0].empty() || !std::ranges::all_of(parts[0], is_letter) ||
      parts[0] == "input" || parts[0] == kPreviousFrames)
    throw InputError(
        "dense.heads: '{}' must be segmentation, depth, motion or image, or NAME=one of those, "
        "with a NAME of letters and digits",
        entry);
  return {parts[0], *kind};
}

std::string DenseHead::spelled() const {
  return name == name_of(kind) ? name : fmt::format("{}={}", name, name_of(kind));
}

at::Tensor DenseHead::maps(const at::Tensor& output) const {
  if (output.dim() == 3) return output.unsqueeze(1);
  return channels_last ? output.permute({0, 3, 1, 2}) : output;
}

at::Tensor DenseHead::result(const at::Tensor& map, const Framing& framing, Size wanted) const {
  const Rect inside = Framing{Rect::of(input), Rect::of(size)}.to_input(framing.in_input);
  const auto part = [&](const at::Tensor& of, std::int64_t axis, double begin, double end) {
    const std::int64_t first = std::min<std::int64_t>(std::llround(begin), of.size(axis) - 1);
    return of.slice(axis, first, std::max<std::int64_t>(first + 1, std::llround(end)));
  };
  const at::Tensor own = part(part(map.cpu().to(at::kFloat), 1, inside.top, inside.bottom), 2,
                              inside.left, inside.right);
  const auto resized = [&](const at::Tensor& some) {
    if (Size{some.size(1), some.size(2)} == wanted) return some;
    return at::upsample_bilinear2d(some.contiguous().unsqueeze(0), {wanted.height, wanted.width},
                                   false)[0];
  };
  if (kind == MapKind::depth) return resized(own).nan_to_num().clamp_min(0);
  if (kind == MapKind::image) return resized(own).nan_to_num().clamp(0, 1);
  if (channels == 1) return (resized(own) > (probabilities ? 0.5 : 0)).to(at::kFloat);
  // A class at a time, since a photograph may have many pixels.
  at::Tensor best = resized(own.narrow(0, 0, 1)).clone(at::MemoryFormat::Contiguous);
  at::Tensor labels = best.new_zeros(best.sizes());
  const std::span<float> highest = elements<float>(best);
  const std::span<float> chosen = elements<float>(labels);
  for (std::int64_t label = 1; label < channels; ++label) {
    const at::Tensor scores = resized(own.narrow(0, label, 1)).contiguous();
    const auto* score = scores.const_data_ptr<float>();
    for (std::size_t i = 0; i < highest.size(); ++i) {
      if (score[i] > highest[i])
        std::tie(highest[i], chosen[i]) = std::pair(score[i], static_cast<float>(label));
    }
  }
  return labels;
}

}  // namespace bitflock
