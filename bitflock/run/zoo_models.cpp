#include "bitflock/run/zoo_models.h"

#include "bitflock/run/box_classes.h"
#include "bitflock/run/dense.h"
#include "bitflock/tasks/dense/map_recognition.h"

namespace bitflock {
namespace {

// A built-in model takes its channels and size from the first few images, unless they are set.
// `size_for` gets the first one's, and whether all have that.
void fill_from_images(Settings& settings, const Dataset& dataset, Size (*size_for)(Size, bool),
                      Fleet& fleet) {
  const Samples& samples = dataset.splits.contains("train") ? dataset.splits.at("train")
                                                            : dataset.splits.begin()->second;
  const std::string found = fleet.once([&] {
    constexpr std::int64_t kLooks = 16;
    const Samples some = samples.draw(kLooks, Key(0).with(Purpose::probe)).first;
    const Size first = some.image(0).size();
    bool gray = true;
    bool alike = true;
    for (std::int64_t index = 0; index < some.size(); ++index) {
      const Image image = some.image(index);
      gray &= image.channels == 1;
      alike &= image.size() == first;
    }
    const Size size = size_for(first, alike);
    return fmt::format("{} [{},{}]", gray ? "gray" : "rgb", size.height, size.width);
  });
  settings.fill("data.channels", found.substr(0, found.find(' ')));
  settings.fill("data.size", found.substr(found.find(' ')));
}

Size size_for_small_classifier(Size first, bool alike) {
  return alike && first.longest() <= 128 ? first : Size{64, 64};
}

Size size_for_encoder(Size /*first*/, bool /*alike*/) { return {224, 224}; }

Size size_for_maps(Size first, bool alike) {
  constexpr std::int64_t kLongest = 512;
  constexpr std::int64_t kStep = 16;
  const std::int64_t longest = std::min(kLongest, first.longest());
  const auto side = [&](std::int64_t own) {
    return std::max(kStep, (own * longest / first.longest() + kStep / 2) / kStep * kStep);
  };
  if (!alike) return {side(first.longest()), side(first.longest())};
  return first.longest() <= kLongest ? first : Size{side(first.height), side(first.width)};
}

std::int64_t count_box_classes(Job& job, const Listing& listing) {
  if (!listing.box_error.empty()) throw InputError("{}", listing.box_error);
  const BoxClasses* classes = classes_of(listing);
  if (classes == nullptr || classes->names.empty())
    throw InputError(
        "training a detector needs labelled boxes, but '{}' has none in YOLO, COCO, Pascal VOC or "
        "xView form",
        job.data);
  job.settings.fill("data.size", "416");
  job.settings.fill("data.channels", "rgb");
  return std::ssize(classes->names);
}

// The encoder, which the weights must fit.
std::string choose_encoder(Job& job, const std::string& name, const Pretrained* pretrained) {
  const Architecture& architecture = Architecture::named(name);
  std::string encoder = name;
  if (architecture.task == "dense") {
    job.settings.fill("zoo.encoder",
                      pretrained != nullptr ? pretrained->architecture : "mobilenetv2");
    encoder = job.settings.text("zoo.encoder");
  }
  if (pretrained != nullptr && pretrained->architecture != encoder) {
    throw InputError("zoo.weights '{}' are those of a {}, not of a {}", pretrained->source,
                     pretrained->architecture, encoder);
  }
  return encoder;
}

}  // namespace

Key initial_key(const Job& job) {
  return Key(job.settings.integer("seed")).with(Purpose::initialize);
}

Dataset labelled_dataset(const Listing& listing, const Job& job, const Graph& model) {
  Dataset dataset = open_dataset(listing, {}, true, model);
  if (dataset.classes.size() < 2) {
    throw InputError("training a classifier needs labels, but '{}' has no two class folders",
                     job.data);
  }
  return dataset;
}

ModelFile build_for_data(Job& job, const Listing& listing, Inputs& inputs, Names& new_weights) {
  if (listing.arrays)
    throw InputError("{} is built for a folder of images, but '{}' holds arrays", job.model,
                     job.data);
  Settings& settings = job.settings;
  const std::string name = job.model.substr(kZooPrefix.size());
  const Architecture& architecture = Architecture::named(name);
  std::optional<Pretrained> weights;
  if (settings.has("zoo.weights")) weights = inputs.weights(settings.text("zoo.weights"));
  const Pretrained* pretrained = weights ? &*weights : nullptr;
  ZooRequest request{.key = initial_key(job),
                     .pretrained = pretrained,
                     .encoder = choose_encoder(job, name, pretrained)};
  Names classes;
  std::int64_t frames = 1;
  if (architecture.task == "detect") {
    request.classes = count_box_classes(job, listing);
  } else if (architecture.task == "dense") {
    fill_from_images(settings, open_dataset(listing, {}, false), size_for_maps, inputs.fleet());
    request.heads = heads_for_data(listing, job, classes);
    if (std::ranges::count(listed_heads(settings), MapKind::motion, &DenseHead::kind) > 0)
      frames = 2;
  } else {
    const Dataset dataset = labelled_dataset(listing, job);
    fill_from_images(settings, dataset,
                     architecture.is_encoder ? size_for_encoder : size_for_small_classifier,
                     inputs.fleet());
    request.classes = std::ssize(dataset.classes);
  }
  const auto size = settings.list<std::int64_t>("data.size");
  request.channels = frames * (settings.text("data.channels") == "gray" ? 1 : 3);
  request.height = size.front();
  request.width = size.back();
  Graph graph = architecture.build(request);
  write_classes(graph, classes);
  if (weights) new_weights = weights->missing_from(graph);
  return {graph, std::ssize(serialize_onnx(graph))};
}

}  // namespace bitflock
