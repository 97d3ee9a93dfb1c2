#include "bitflock/workspace/open_model.h"

#include "bitflock/tasks/metadata.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

// The encoder, which the weights must fit.
std::string choose_encoder(Job& job, const std::string& name, const Pretrained* pretrained) {
  const Architecture& architecture = Architecture::named(name);
  std::string encoder = name;
  if (architecture.takes_encoder) {
    job.settings.fill("zoo.encoder",
                      pretrained != nullptr ? pretrained->architecture : "mobilenetv2");
    encoder = job.settings.text("zoo.encoder");
  }
  if (pretrained != nullptr && pretrained->architecture != encoder)
    throw InputError("zoo.weights '{}' are those of a {}, not of a {}", pretrained->source,
                     pretrained->architecture, encoder);
  return encoder;
}

}  // namespace

Graph build_for_data(Job& job, const Listing& listing, Inputs& inputs, Names& new_weights) {
  if (listing.arrays)
    throw InputError("{} is built for a folder of images, but '{}' holds arrays", job.model,
                     job.data);
  Settings& settings = job.settings;
  const std::string name = job.model.substr(kZooPrefix.size());
  const Architecture& architecture = Architecture::named(name);
  std::optional<Pretrained> weights;
  if (settings.has("zoo.weights")) weights = inputs.weights(settings.text("zoo.weights"));
  const Pretrained* pretrained = weights ? &*weights : nullptr;
  Building building{job,
                    listing,
                    inputs.fleet(),
                    architecture,
                    {.key = initial_key(settings),
                     .pretrained = pretrained,
                     .encoder = choose_encoder(job, name, pretrained)}};
  std::ranges::find(all_tasks(), architecture.task, &TaskRow::name)->describe_model(building);
  ZooRequest& request = building.request;
  const auto size = settings.list<std::int64_t>("data.size");
  request.channels = building.frames * (settings.text("data.channels") == "gray" ? 1 : 3);
  request.height = size.front();
  request.width = size.back();
  Graph graph = architecture.build(request);
  write_classes(graph, building.classes);
  if (weights) new_weights = weights->missing_from(graph);
  return graph;
}

}  // namespace bitflock
