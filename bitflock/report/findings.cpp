#include "bitflock/report/findings.h"

#include "bitflock/passes/passes.h"
#include "bitflock/report/page.h"

namespace bitflock {

Json findings_of(const Workspace& work, const Graph& result, const std::optional<Graph>& exact,
                 ThreadPool& threads) {
  const Settings& settings = work.job.settings;
  const auto drawn = [count = settings.integer("report.images")](const Samples& samples) {
    return samples.draw(count, Key(0).with(Purpose::subset).with(2)).first;
  };
  const PlainSlices slices{drawn(work.handler().views_of(drawn(work.data.scoring), settings)),
                           work.source.how, 1};
  Json findings = {
      {"format", 1}, {"images", slices.samples.size()}, {"classes", work.source.classes}};
  if (slices.samples.size() == 0) return findings;
  const Model model{result, work.source.model.runtime};
  if (exact) findings.update(look_into_layers(model, fold_batch_norm(*exact), slices, threads));
  if (slices.samples.arrays() != nullptr) return findings;
  const Illustrations shown =
      work.handler().illustrate({work.source, settings, model, slices, threads});
  for (const auto& [image, caption, is_lossless] : shown.pictures)
    findings["samples"].push_back(stored_picture(image, caption, is_lossless));
  if (!shown.curves.is_null()) findings["curves"] = shown.curves;
  return findings;
}

}  // namespace bitflock
