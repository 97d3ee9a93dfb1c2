#include "bitflock/run/subject.h"

#include <fmt/ranges.h>

#include <cmath>
#include "bitflock/base/activity.h"
#include "bitflock/data/boxes/labels.h"
#include "bitflock/graph/flow.h"
#include "bitflock/run/model_file.h"
#include "bitflock/tasks/dense/map_recognition.h"
#include "bitflock/tasks/detect/recognition.h"
#include "bitflock/tasks/tasks.h"
#include "bitflock/zoo/darknet.h"

namespace bitflock {
namespace {

// What a model's input declares; negative where it is dynamic.
struct ImagePort {
  std::int64_t channels = -1;
  std::int64_t height = -1;
  std::int64_t width = -1;
  bool nhwc = false;
  std::int64_t frames = 1;
};

ImagePort image_port(const Graph& graph, bool may_take_two_frames = false) {
  const Port& input = main_input(graph);
  require_fed_by_images(graph);
  if (!c10::isFloatingType(input.type) && input.type != at::kByte) {
    throw InputError(
        "the model's input '{}' is {}, which images cannot fill; give .npy or .npz arrays as data",
        input.name, c10::toString(input.type));
  }
  if (!input.shape) return {};
  std::vector<Dimension> shape = *input.shape;
  if (shape.size() == 3) shape.insert(shape.begin(), Dimension{});
  const auto is_colours = [&](std::size_t axis) {
    return shape[axis].size == 1 || shape[axis].size == 3;
  };
  const auto size = [&](std::size_t axis) { return shape[axis].size; };
  if (shape.size() == 4) {
    if (!is_colours(1) && is_colours(3)) return {size(3), size(1), size(2), true};
    if (is_colours(1) || size(1) < 0) return {size(1), size(2), size(3), false};
    const auto is_two = [&](std::size_t axis) {
      return may_take_two_frames && (size(axis) == 2 || size(axis) == 6);
    };
    if (is_two(1)) return {size(1) / 2, size(2), size(3), false, 2};
    if (is_two(3)) return {size(3) / 2, size(1), size(2), true, 2};
  }
  throw InputError(
      "the model's input '{}' is {}, which is no batch of images with 1 or 3 channels; give .npy "
      "or .npz arrays as data",
      input.name, input.shape_text());
}

bool has_task(const Settings& settings, const char* task) {
  return settings.find("task") == Settings::Value(task);
}

Preprocessing preprocessing_for(const Graph& graph, Settings& settings) {
  const ImagePort port = image_port(graph, has_task(settings, "dense"));
  settings.fill("data.channels", port.channels == 1 ? "gray" : "rgb");
  const std::string channels = settings.text("data.channels");
  const std::string declared = main_input(graph).shape_text();
  if (port.channels > 0 && (port.channels == 1) != (channels == "gray")) {
    throw InputError("data.channels={} does not fit the model's input {}", channels, declared);
  }
  settings.fill("data.resize", "crop");
  settings.fill("data.crop_ratio", "0.875");
  if (port.height > 0 && port.width > 0)
    settings.fill("data.size", fmt::format("[{},{}]", port.height, port.width));
  if (!settings.has("data.size")) {
    throw InputError(
        "the model's input {} has no fixed size; give one, such as data.size=[224,224]", declared);
  }
  Settings complete = settings;
  complete.fill("data.mean", "0");
  complete.fill("data.std", "1");
  Preprocessing how = Preprocessing::of(complete);
  if ((port.height > 0 && port.height != how.height) ||
      (port.width > 0 && port.width != how.width)) {
    throw InputError("data.size={} does not fit the model's input {}",
                     settings.spelled("data.size"), declared);
  }
  settings.set("data.size", fmt::format("[{},{}]", how.height, how.width));
  how.model_takes_nhwc = port.nhwc;
  how.frames = port.frames;
  return how;
}

// A Darknet model takes any size until one is chosen.
void fix_input_size(Graph& graph, const Settings& settings) {
  const auto step = graph.metadata.extract(kSizeStepKey);
  auto& declared = graph.inputs[0].shape;
  if (!step || !declared || declared->size() != 4) return;
  const Ints size = settings.list<std::int64_t>("data.size");
  const std::int64_t multiple =
      std::max<std::int64_t>(1, whole_number_in(step.mapped()).value_or(1));
  if (size.front() % multiple != 0 || size.back() % multiple != 0)
    throw InputError("data.size={} does not fit the model, whose sides are multiples of {}",
                     settings.spelled("data.size"), multiple);
  std::vector<Dimension>& shape = *declared;
  shape[2] = {size.front()};
  shape[3] = {size.back()};
}

// Outputs of a fixed size say so, which they may not do yet, or no longer rightly.
void declare_outputs(Graph& graph, const Tensors& outputs) {
  const auto& input = main_input(graph).shape;
  const bool is_fixed = input && input->size() == 4 && (*input)[2].size > 0;
  const Names names = network_outputs(graph);
  for (Port& port : graph.outputs) {
    const std::size_t index = std::ranges::find(names, port.name) - names.begin();
    if (index == names.size() || !port.shape) continue;
    std::vector<Dimension>& shape = *port.shape;
    if (std::ssize(shape) != outputs[index].dim()) continue;
    for (std::int64_t axis = 1; axis < outputs[index].dim(); ++axis) {
      Dimension& declared = shape[axis];
      if (declared.size > 0 || (is_fixed && declared.name.empty()))
        declared = {outputs[index].size(axis)};
    }
  }
}

// The settings and the files come first, and then what the graph does to its input.
void settle_preprocessing(Subject& subject, const Settings& given, Settings& settings,
                          Fleet& fleet) {
  const Graph& graph = subject.model.graph;
  if (subject.head && subject.head->family == Head::Family::yolox &&
      subject.how.channels == "rgb" && !settings.has("data.channels"))
    subject.how.channels = "bgr";  // OpenCV's, in which it is trained
  subject.has_stated_order = settings.has("data.channels");
  if (!subject.basis.exists())
    subject.basis = fill_from_graph(settings, subject.model, subject.how, fleet.lanes());
  settings.fill("data.channels", subject.how.channels);
  expand_normalize(settings, given);
  subject.how = preprocessing_for(graph, settings);
}

// These follow from the model and the device. A count of cores or workers would change the result.
void fill_batch_sizes(std::int64_t pixels, at::Device device, Settings& settings) {
  struct Sizes {
    std::int64_t side;  // for images up to this one
    std::int64_t batch;
    std::int64_t slice;
    std::int64_t largest_gpu_slice;
  };
  static constexpr std::array<Sizes, 3> kSizes = {
      {{64, 64, 16, 256}, {320, 32, 8, 32}, {0, 32, 2, 8}}};
  Sizes sizes = *std::find_if(kSizes.begin(), kSizes.end() - 1,
                              [&](const Sizes& row) { return pixels <= row.side * row.side; });
  if (has_task(settings, "detect") || has_task(settings, "dense"))
    sizes = {0, has_task(settings, "detect") ? 16 : 8, std::min<std::int64_t>(sizes.slice, 4),
             sizes.largest_gpu_slice};
  settings.fill("train.batch", std::to_string(sizes.batch));
  // A GPU is quicker on large slices, but a batch should still have work for four.
  const std::int64_t on_gpu =
      std::clamp((settings.integer("train.batch") + 3) / 4, sizes.slice, sizes.largest_gpu_slice);
  settings.fill("train.slice", std::to_string(device.is_cpu() ? sizes.slice : on_gpu));
}

// A model that gives maps is dense if it is said to be, looks it, or has targets to match.
void open_maps(Subject& subject, const Tensors& outputs, const std::function<Names()>& find_targets,
               Settings& settings) {
  const Graph& graph = subject.model.graph;
  std::vector<DenseHead> heads =
      maps_among(graph, outputs, subject.how.size(), subject.how.model_takes_nhwc);
  if (heads.empty() && has_task(settings, "dense"))
    throw InputError(
        "task dense needs outputs with values for each pixel, and '{}' {} or another has none; use "
        "task=distill",
        graph.outputs[0].name, graph.outputs[0].shape_text());
  if (heads.empty()) return;
  const Names roles = find_targets ? find_targets() : Names{};
  const bool crops = settings.find("data.resize") == Settings::Value("crop");
  if (!roles.empty() || (looks_like_segmenter(heads) && !crops)) settings.fill("task", "dense");
  if (!has_task(settings, "dense")) return;
  name_heads(heads, graph, roles, settings);
  settings.fill("data.resize", "stretch");
  if (crops)
    throw InputError(
        "data.resize=crop would leave a part of each map out; use stretch or letterbox");
  const auto first = std::ranges::find(heads, MapKind::segmentation, &DenseHead::kind);
  if (first != heads.end() && std::ssize(subject.classes) == first->class_count()) {
    first->classes = subject.classes;
  } else {
    subject.classes.clear();
  }
  if (std::ranges::count(heads, MapKind::depth, &DenseHead::kind) > 0) fill_depth_scale(settings);
  subject.class_count.reset();
  subject.maps = std::move(heads);
}

// Finds out what it is for, and fills the task.
void recognise(Subject& subject, bool takes_images, const std::function<Names()>& find_targets,
               Settings& settings, Fleet& fleet) {
  const Tensors outputs = FixedModel(subject.model, fleet.lanes())(subject.example);
  subject.classes = classes_in_metadata(subject.model.graph);
  subject.class_count = class_count(outputs);
  subject.gives_one_value = is_one_value(outputs);
  if (subject.gives_one_value && (has_task(settings, "classify") || subject.classes.size() == 2))
    subject.class_count = 2;
  if (!takes_images && has_task(settings, "dense")) settings.set("task", "distill");
  const bool must_detect = has_task(settings, "detect");
  if (takes_images && !has_task(settings, "dense") &&
      (must_detect || settings.has("detect.head") || !subject.class_count)) {
    subject.head = recognise_head(
        {subject.model.graph, outputs, subject.how.size(), std::ssize(subject.classes)}, settings);
  }
  if (subject.head) {
    subject.class_count.reset();
    declare_outputs(subject.model.graph, outputs);
    settings.fill("data.resize", "letterbox");
    settings.fill("task", "detect");
  } else if (takes_images) {
    open_maps(subject, outputs, find_targets, settings);
  }
  if (subject.maps.empty() &&
      std::ssize(subject.classes) != (subject.head ? subject.head->classes : subject.class_count))
    subject.classes.clear();
  settings.fill("task", subject.class_count ? "classify" : "distill");
  if (settings.text("task") != "detect") subject.head.reset();
  if (must_detect && !subject.head) {
    throw InputError(
        "task detect needs images, and a YOLO head that can be decoded; name it with detect.head, "
        "or use task=distill");
  }
}

Model probed(Graph graph, Runtime runtime, const Tensors& example, Fleet& fleet) {
  runtime.batching = probe_batching(graph, runtime, feeds_for(graph, example), fleet.lanes());
  return {std::move(graph), runtime};
}

}  // namespace

Runtime runtime_for(Settings& settings, Fleet& fleet) {
  Runtime runtime{.device = fleet.device(),
                  .integer = settings.text("quant.arithmetic") == "integer",
                  .cpu = kernels::this_cpu()};
  const std::string fastest = fleet.once([&] { return std::string(runtime.fastest_gradients()); });
  settings.fill("train.gradients", fastest);
  static const std::map<std::string, Gradients> formats = {{"float32", Gradients::float32},
                                                           {"bfloat16", Gradients::bfloat16},
                                                           {"int8", Gradients::int8}};
  if (runtime.device.is_cpu() || runtime.has_bfloat16())
    runtime.gradients = formats.at(settings.text("train.gradients"));
  return runtime;
}

Subject Subject::open(Graph graph, Settings& settings, Fleet& fleet, const ArraySamples* arrays,
                      const std::function<Names()>& find_targets, const ExporterConfig& config) {
  set_activity("trying the model");
  if (has_task(settings, "codec") || settings.find("data.resize") == Settings::Value("none"))
    throw InputError("task codec and data.resize=none need a codec, such as zoo:mbt2018-mean");
  if (settings.has("detect.tile"))
    settings.fill("detect.tile_above", std::to_string(settings.integer("detect.tile") * 3 / 2));
  const Settings given = settings;
  Subject subject;
  if (arrays == nullptr) {
    subject.basis = fill_from_files(settings, graph, config);
  } else {
    fill_from_metadata(settings, graph);
  }
  fix_input_size(graph, settings);
  // The defaults of preprocessing depend on what the model turns out to be.
  if (Settings provisional = settings; arrays == nullptr)
    subject.how = preprocessing_for(graph, provisional);
  subject.example = arrays == nullptr ? Tensors{blank_input(subject.how, 1)} : arrays->load({0});
  subject.model = probed(std::move(graph), runtime_for(settings, fleet), subject.example, fleet);
  recognise(subject, arrays == nullptr, find_targets, settings, fleet);
  if (arrays == nullptr) {
    settle_preprocessing(subject, given, settings, fleet);
  } else if (!arrays->are_alike()) {
    settings.fill("train.slice", "1");
  }
  fill_batch_sizes(subject.pixels(), fleet.device(), settings);
  if (subject.head) {
    settings.fill("detect.tile", std::to_string(subject.how.size().longest()));
    settings.fill("detect.tile_above", "0");
  }
  if (settings.text("task") == "classify" && !subject.class_count) {
    const Port& output = subject.model.graph.outputs.front();
    throw InputError(
        "task classify needs one output with a score for each class, but the model has {}, the "
        "first being "
        "'{}' {}; use task=distill",
        subject.model.graph.outputs.size(), output.name, output.shape_text());
  }
  return subject;
}

void Subject::adopt(const Normalization& normalization, Basis reason, Settings& settings) {
  normalization.set(settings);
  how = normalization.applied_to(how);
  basis = std::move(reason);
}

std::string Subject::input_text(const Settings& settings) const {
  return fmt::format("{} {}, mean [{:.4g}], std [{:.4g}] ({})", settings.spelled("data.size"),
                     how.channels, fmt::join(settings.list<double>("data.mean"), ","),
                     fmt::join(settings.list<double>("data.std"), ","), basis.why);
}

std::int64_t Subject::pixels() const {
  if (how.height > 0) return how.height * how.width;
  return std::max<std::int64_t>(1, std::ranges::max(example, {}, &at::Tensor::numel).numel() / 3);
}

double Subject::chance(std::int64_t images) const {
  if (head) return 1;
  if (!maps.empty())
    return has_classes(maps[0].kind) ? 50 / static_cast<double>(maps[0].class_count()) : 0;
  const double share = 1 / static_cast<double>(class_count.value_or(1));
  return 100 * share +
         std::max(2.0, 200 * std::sqrt(share * (1 - share) / static_cast<double>(images)));
}

Model Subject::counterpart(Graph graph, const std::string& name, Fleet& fleet) const {
  const auto signature = [&](const Model& of) {
    std::vector<Ints> sizes;
    for (const at::Tensor& output : FixedModel(of, fleet.lanes())(example))
      sizes.push_back(output.sizes().vec());
    return sizes;
  };
  try {
    Model other = probed(std::move(graph), model.runtime, example, fleet);
    if (signature(other) == signature(model)) return other;
    throw InputError("its outputs are {}, not {}", signature(other), signature(model));
  } catch (const InputError& error) {
    throw InputError("'{}' does not fit the model: {}", name, error.what());
  }
}

Samples Subject::views_of(const Samples& samples, const Settings& settings) const {
  return head ? samples.cut(Tiling::of(settings, how.size())) : samples;
}

std::unique_ptr<Task> Subject::task(const Settings& settings) const {
  if (!maps.empty()) return dense_task(maps);
  if (head) return detect_task(*head, classes, Thresholds::of(settings));
  if (settings.text("task") == "classify") return classify_task(classes, model.graph);
  return distill_task(std::ranges::any_of(model.graph.nodes, [](const Node& node) {
    return node.is_any_of({"TopK", "NonMaxSuppression"}) ||
           node.op.find("NMS") != std::string::npos;
  }));
}

}  // namespace bitflock
