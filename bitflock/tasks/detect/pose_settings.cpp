#include <fmt/ranges.h>

#include "bitflock/data/boxes/labels.h"
#include "bitflock/graph/builder.h"
#include "bitflock/tasks/detect/detect.h"

namespace bitflock {

void fill_pose_settings(Head& head, const BoxClasses* data, Settings& settings) {
  if (head.extras.kind != Extras::Kind::keypoints) return;
  const std::int64_t count = head.extras.keypoints();
  if (data != nullptr && !data->flipped_keypoints.empty())
    settings.fill("pose.flip", fmt::format("{}", data->flipped_keypoints));
  if (constexpr std::int64_t kOfCocosPeople = 17; count == kOfCocosPeople) {
    settings.fill("pose.flip", "[0,2,1,4,3,6,5,8,7,10,9,12,11,14,13,16,15]");
    settings.fill(
        "pose.sigmas",
        "[.026,.025,.025,.035,.035,.079,.079,.072,.072,.062,.062,.107,.107,.087,.087,.089,.089]");
  }
  settings.fill("pose.sigmas",
                fmt::format("{}", std::vector(count, 1 / static_cast<double>(count))));
  head.extras.sigmas = settings.list<double>("pose.sigmas");
  if (std::ssize(head.extras.sigmas) != count)
    throw InputError("pose.sigmas has {} numbers, but there are {} keypoints",
                     head.extras.sigmas.size(), count);
  if (settings.has("pose.flip") &&
      !std::ranges::is_permutation(settings.list<std::int64_t>("pose.flip"), counting(count)))
    throw InputError(
        "pose.flip, or the data's flip_idx, is {}, but must hold each number from 0 to {} once",
        settings.spelled("pose.flip"), count - 1);
}

}  // namespace bitflock
