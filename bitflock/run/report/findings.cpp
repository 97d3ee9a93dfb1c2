#include "bitflock/run/report/findings.h"

#include "bitflock/passes/passes.h"

namespace bitflock {

Json findings_of(const Workspace& work, const Graph& result, const std::optional<Graph>& exact,
                 Lanes& lanes) {
  const Settings& settings = work.job.settings;
  const auto drawn = [count = settings.integer("report.images")](const Samples& samples) {
    return samples.draw(count, Key(0).with(Purpose::subset).with(2)).first;
  };
  const PlainSlices slices{drawn(work.subject.views_of(drawn(work.data.scoring), settings)),
                           work.subject.how, 1};
  Json findings = {
      {"format", 1}, {"images", slices.samples.size()}, {"classes", work.subject.classes}};
  if (slices.samples.size() == 0) return findings;
  const Model model{result, work.subject.model.runtime};
  if (exact) findings.update(look_into_layers(model, fold_batch_norm(*exact), slices, lanes));
  if (slices.samples.arrays() == nullptr) findings.update(show_samples(work, model, slices, lanes));
  return findings;
}

}  // namespace bitflock
