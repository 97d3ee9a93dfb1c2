
#include "bitflock/stages/judge.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

Vitals vitals(const StageContext& context, const Model& model) {
  // Whole images, of which the metrics are.
  const std::int64_t count = std::clamp<std::int64_t>(images_to_judge(context) / 2, 8, 64);
  const Samples some = context.work.data.training.draw(count, Key(0).with(Purpose::probe)).first;
  const bool is_tiled = context.work.slices(some).samples.size() > 8 * count;
  return vitals_of(model, *context.work.task,
                   context.work.slices(is_tiled ? some.draw(1, Key(0)).first : some),
                   context.fleet);
}

}  // namespace

void require_alive(const StageContext& context, const Graph& trained, std::int64_t steps) {
  if (steps == 0 || context.work.job.dry_run) return;
  constexpr double kExplosion = 1e4;
  constexpr std::int64_t kTimeToLearn = 100;  // steps
  const Vitals after = vitals(context, context.as_shipped(trained));
  const Vitals before = vitals(context, context.input());
  if (std::isfinite(before.size) && !std::isfinite(after.size))
    throw Diverged("training has diverged: the model's outputs are infinite or NaN");
  const bool has_had_time = steps >= kTimeToLearn;
  // A new model's running statistics are wild at first.
  if (after.size > kExplosion * std::max(1.0, before.size) &&
      (has_had_time || !context.starts_untrained()))
    throw Diverged(
        fmt::format("training has diverged: the model's outputs have grown from {:.3g} to {:.3g}",
                    before.size, after.size));
  if (!context.work.job.is_final || task_of(context.settings()).is_self_supervised) return;
  if (before.varies && !after.varies)
    throw Diverged("training has collapsed: the model gives the same output for all images");
  if (!context.work.job.role.teaches) return;
  if (after.gives_one_class && has_had_time)
    throw Diverged("training has collapsed: the model gives all images the same class");
  if (!before.score || !after.score) return;
  const double chance =
      context.work.handler().chance(std::min<std::int64_t>(64, context.work.data.training.size()));
  constexpr double kCompetent = 20;  // points above chance
  if (*before.score >= chance + kCompetent &&
      *after.score <= chance + (*before.score - chance) / 10)
    throw Diverged(
        fmt::format("training has collapsed: on training images, the score fell from "
                    "{:.1f} to {:.1f}",
                    *before.score, *after.score));
}

}  // namespace bitflock
