#include "bitflock/tasks/table.h"

namespace bitflock {

TaskRow classify_row();
TaskRow codec_row();
TaskRow dense_row();
TaskRow detect_row();
TaskRow distill_row();
TaskRow obb_row();
TaskRow pose_row();
TaskRow segment_row();

std::span<const TaskRow> all_tasks() {
  static const std::array rows = {codec_row(), classify_row(), detect_row(), segment_row(),
                                  pose_row(),  obb_row(),      dense_row(),  distill_row()};
  return rows;
}

const TaskRow& task_of(const Settings& settings) {
  const std::span<const TaskRow> rows = all_tasks();
  return *std::find_if(rows.begin(), rows.end() - 1,
                       [&](const TaskRow& row) { return settings.is("task", row.name); });
}

void recognise_task(Recognition seen) {
  Settings& settings = seen.settings;
  std::shared_ptr<TaskHandler>& handler = seen.source.handler;
  const TaskRow& fallback = all_tasks().back();
  if (&task_of(settings) != &fallback) {
    seen.is_asked = true;
    handler = task_of(settings).recognise(seen);
    if (handler) return;
    settings.set("task", fallback.name);
  }
  // Even if its outputs stay unread, what a model is decides its preprocessing and its metadata.
  seen.is_asked = false;
  seen.is_wanted = !settings.has("task");
  for (const TaskRow& row : all_tasks()) {
    handler = row.recognise(seen);
    if (!handler) continue;
    settings.fill("task", row.name);
    break;
  }
  if (!seen.is_wanted) handler = fallback.recognise(seen);
}

void Building::fill_from_images(const Dataset& dataset, Size (*size_for)(Size, bool)) const {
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
  job.settings.fill("data.channels", found.substr(0, found.find(' ')));
  job.settings.fill("data.size", found.substr(found.find(' ')));
}

}  // namespace bitflock
