#include "bitflock/data/each_image.h"

#include "bitflock/base/activity.h"

namespace bitflock {
namespace {

// `take(first, made)` gets the results of some images in a row.
template <class Take>
void sweep_images(std::int64_t images, std::string_view activity,
                  const std::function<std::string(std::int64_t)>& make, Fleet& fleet,
                  Progress& progress, Take take) {
  set_activity(std::string(activity));
  progress.begin(activity, images, 0);
  auto batches = fleet.sweep(images, [](std::int64_t index) { return index; });
  for (std::int64_t done = 0; !batches.done();) {
    if (fleet.stop_signal() != 0) throw Stopped(fleet.stop_signal());
    const Names made = fleet.gather(batches.next(), make);
    take(done, made);
    done += std::ssize(made);
    progress.advance(done, "");
  }
}

}  // namespace

void make_and_write(std::int64_t images, std::string_view activity,
                    const std::function<std::string(std::int64_t)>& make,
                    const std::function<void(std::int64_t, const std::string&)>& write,
                    Fleet& fleet, Progress& progress) {
  sweep_images(images, activity, make, fleet, progress, [&](std::int64_t first, const Names& made) {
    fleet.once([&] {
      for (std::int64_t i = 0; i < std::ssize(made); ++i) write(first + i, made[i]);
    });
  });
}

Names make_for_each(std::int64_t images, std::string_view activity,
                    const std::function<std::string(std::int64_t)>& make, Fleet& fleet,
                    Progress& progress) {
  Names all;
  sweep_images(images, activity, make, fleet, progress, [&](std::int64_t, const Names& made) {
    all.insert(all.end(), made.begin(), made.end());
  });
  return all;
}

}  // namespace bitflock
