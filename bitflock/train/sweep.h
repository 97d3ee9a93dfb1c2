#pragma once

#include "bitflock/base/activity.h"
#include "bitflock/data/slices.h"
#include "bitflock/fleet/fleet.h"

namespace bitflock {

/// Shows every sample to the fleet exactly once. `use(batch)` passes each batch to a verb.
/// Throws Stopped if a signal asks for that.
template <class Use>
void sweep_samples(const PlainSlices& slices, Fleet& fleet, Progress& progress,
                   std::string_view activity, Use use) {
  const std::int64_t count = slices.count();
  auto batches = fleet.sweep(count, [&slices, device = fleet.device()](std::int64_t slice) {
    return slices.load(slice).to(device);
  });
  set_activity(std::string(activity));
  progress.begin(activity, slices.samples.size(), 0);
  for (std::int64_t done = 0; !batches.done();) {
    if (fleet.stop_signal() != 0) throw Stopped(fleet.stop_signal());
    const Batch<Slice> batch = batches.next();
    use(batch);
    done += batch.count;
    progress.advance(Slicing{slices.samples.size(), slices.slice_size}.end(done - 1), "");
  }
}

}  // namespace bitflock
