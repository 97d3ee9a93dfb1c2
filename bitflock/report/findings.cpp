#include "bitflock/report/findings.h"

#include "bitflock/exec/flow.h"
#include "bitflock/exec/layers.h"
#include "bitflock/passes/passes.h"
#include "bitflock/report/page.h"

namespace bitflock {
namespace {

// The filters of each layer before and after.
Json widths_of(const Graph& before, const Graph& after) {
  const Links links(after);
  Json layers = Json::array();
  for (const Node& node : before.nodes) {
    const Node* twin = links.producer(node.outputs[0]);
    if (!is_weighted_layer(before, node) || twin == nullptr || !is_weighted_layer(after, *twin))
      continue;
    const at::Tensor weights = before.constant(node, 1);
    const at::Tensor own = after.constant(*twin, 1);
    const std::int64_t whole = weights.size(output_axis(node, weights));
    const std::int64_t left = own.size(output_axis(*twin, own));
    layers.push_back({{"name", node.label()}, {"before", whole}, {"after", left}});
  }
  return layers;
}

}  // namespace

Json findings_of(const Workspace& work, const Exhibit& exhibit, ThreadPool& threads) {
  const Settings& settings = work.job.settings;
  const std::optional<Graph>& exact = exhibit.exact;
  const auto drawn = [count = settings.integer("report.images")](const Samples& samples) {
    return samples.draw(count, Key(0).with(Purpose::subset).with(2)).first;
  };
  const PlainSlices slices{drawn(work.handler().views_of(drawn(work.data.scoring), settings)),
                           work.source.how, 1};
  Json findings = {
      {"format", 1}, {"images", slices.samples.size()}, {"classes", work.source.classes}};
  if (!exhibit.latency.is_null()) findings["latency"] = exhibit.latency;
  if (exhibit.is_pruned)
    findings["widths"] =
        widths_of(fold_batch_norm(work.source.model.graph), exact.value_or(exhibit.result));
  if (slices.samples.size() == 0) return findings;
  const Model model{exhibit.result, work.source.model.runtime};
  if (exact) findings.update(look_into_layers(model, fold_batch_norm(*exact), slices, threads));
  if (slices.samples.arrays() != nullptr) return findings;
  const Illustrations shown =
      work.handler().illustrate({work.source, settings, model, slices, threads});
  std::vector<Picture> before;
  if (exact)
    before = work.handler()
                 .illustrate({work.source, settings, {*exact, model.runtime}, slices, threads})
                 .pictures;
  const auto add = [&](const Picture& picture, const std::string& prefix) {
    findings["samples"].push_back(
        stored_picture(picture.image, prefix + picture.caption, picture.is_lossless));
  };
  // A picture that both models give, such as the input, is shown once.
  for (std::size_t i = 0; i < shown.pictures.size(); ++i) {
    const Picture& own = shown.pictures[i];
    const bool differs =
        before.size() == shown.pictures.size() &&
        (before[i].caption != own.caption || before[i].image.pixels != own.image.pixels);
    if (differs) {
      add(before[i], "float: ");
      findings["samples"].back()["is_original"] = true;
    }
    add(own, differs ? "compressed: " : "");
  }
  if (!shown.curves.is_null()) findings["curves"] = shown.curves;
  return findings;
}

}  // namespace bitflock
