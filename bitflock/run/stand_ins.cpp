#include "bitflock/run/stand_ins.h"

#include <set>

#include "bitflock/base/json.h"
#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/damaged_images.h"
#include "bitflock/data/maps/kind.h"

namespace bitflock {
namespace {

using Indices = std::vector<std::size_t>;

constexpr std::size_t kVacant = SIZE_MAX;

template <class List>
auto picked(const List& list, const Indices& indices) {
  std::vector<std::remove_cvref_t<decltype(list[0])>> items;
  if (list.empty()) return items;
  for (const std::size_t index : indices) items.push_back(list[index]);
  return items;
}

void rearrange(SplitListing& split, const Indices& indices) {
  split.files = FileList(picked(split.files, indices));
  split.labels = picked(split.labels, indices);
  for (auto& [role, targets] : split.maps) targets = FileList(picked(targets, indices));
  if (!split.boxes) return;
  BoxLabels boxes = *split.boxes;
  boxes.annotations.headers = picked(boxes.annotations.headers, indices);
  boxes.annotations.objects = picked(boxes.annotations.objects, indices);
  split.boxes = std::make_shared<BoxLabels>(std::move(boxes));
}

// Each vacant place takes the next image that is not held out for scoring.
void fill_vacancies(Indices& indices) {
  const Samples trained =
      hold_out(Samples(image_files(FileList(Names(indices.size(), "image"))), {})).second;
  Indices whole;
  for (std::int64_t i = 0; i < trained.size(); ++i) {
    if (indices[trained.place_in_source(i)] != kVacant) whole.push_back(trained.place_in_source(i));
  }
  if (whole.empty()) throw InputError("no training image can be read");
  for (std::size_t place = 0; place < indices.size(); ++place) {
    if (indices[place] != kVacant) continue;
    const auto next = std::ranges::upper_bound(whole, place);
    indices[place] = indices[next == whole.end() ? whole.back() : *next];
  }
}

std::set<std::pair<std::string, std::string>> pairs_in(const Facts& facts) {
  const Names texts = split(facts.bytes(), std::string_view("\0", 1));
  std::set<std::pair<std::string, std::string>> pairs;
  for (std::size_t i = 0; i + 1 < texts.size(); i += 2) pairs.emplace(texts[i], texts[i + 1]);
  return pairs;
}

}  // namespace

StandIns::StandIns(const std::string& stored) : in_use_(!stored.empty()) {
  if (!in_use_) return;
  const Json json = Json::from_msgpack(stored);
  stored_size_ = json.at("images");
  stored_ = json.at("damaged").get<Places>();
}

std::string StandIns::stored() const {
  return in_use_ ? as_msgpack({{"images", split_.files.size()}, {"damaged", damaged_}}) : "";
}

std::string StandIns::name_of(std::size_t place) const {
  return fs::absolute(split_.files[place]).lexically_normal().lexically_relative(root_);
}

namespace {

Indices places_of(std::size_t listed, const auto& stored, const auto& name_of) {
  Indices indices;
  for (std::size_t next = 0; next < listed || stored.contains(indices.size());) {
    const auto known = stored.find(indices.size());
    const bool is_gone =
        known != stored.end() && (next == listed || name_of(next) != known->second);
    indices.push_back(is_gone ? kVacant : next++);
  }
  return indices;
}

}  // namespace

bool StandIns::fill(Listing& listing, const fs::path& root, bool skips, Fleet& fleet) {
  const auto training = listing.splits.find(listing.splits.contains("all") ? "all" : "train");
  if (listing.arrays || training == listing.splits.end() || (skips && !in_use_)) return in_use_;
  split_ = training->second;
  root_ = fs::absolute(root).lexically_normal();
  if (!in_use_ || split_.files.empty()) return in_use_;

  // For each place that the run began with.
  Indices indices =
      places_of(split_.files.size(), stored_, std::bind_front(&StandIns::name_of, this));
  damaged_ = stored_;
  // Then the data has changed in other ways too, which its fingerprint will show.
  if (indices.size() != stored_size_) {
    damaged_.clear();
    std::erase(indices, kVacant);
  }
  for (const auto& [place, name] : damaged_) {
    if (indices[place] == kVacant)
      listing.skipped.push_back(fmt::format("'{}' was damaged, and has been removed", name));
  }
  if (skips) {
    const Listing tried = without_damaged({.splits = {*training}}, fleet);
    listing.skipped.insert(listing.skipped.end(), tried.skipped.begin(), tried.skipped.end());
    const FileList& whole = tried.splits.begin()->second.files;
    for (std::size_t place = 0, next = 0; place < indices.size(); ++place) {
      if (indices[place] == kVacant) continue;
      if (next < whole.size() && whole[next] == split_.files[indices[place]]) {
        ++next;
      } else {
        damaged_[place] = name_of(std::exchange(indices[place], kVacant));
      }
    }
  }
  fill_vacancies(indices);
  rearrange(split_, indices);
  training->second = split_;
  return true;
}

bool StandIns::take_note_of(std::string_view message) {
  const auto is_named = [&](const std::string& file) {
    return !file.empty() && message.find(fmt::format("'{}'", file)) != std::string_view::npos;
  };
  bool names_one = false;
  for (std::size_t place = 0; place < split_.files.size(); ++place) {
    const auto has_it = [&](const auto& targets) { return is_named(targets.second[place]); };
    if (!is_named(split_.files[place]) && std::ranges::none_of(split_.maps, has_it)) continue;
    damaged_.try_emplace(place, name_of(place));
    names_one = in_use_ = true;
  }
  return names_one;
}

// An image's facts, and those of its targets, are named by it, in quotes.
bool StandIns::explain(const Facts& before, const Facts& now) const {
  const auto old_facts = pairs_in(before);
  const auto new_facts = pairs_in(now);
  std::set<std::string> changed;
  const auto add = [&](const std::string& name) {
    changed.insert(name.substr(std::min(name.find('\''), name.size())));
  };
  for (const auto& fact : old_facts) {
    if (!new_facts.contains(fact)) add(fact.first);
  }
  for (const auto& [name, value] : new_facts) {
    const auto old = old_facts.lower_bound({name, ""});
    if (old == old_facts.end() || old->first != name) add(name);
  }
  const auto is_damaged = [&](const std::string& image) {
    return std::ranges::any_of(damaged_, [&](const auto& place) {
      return image.find(fs::path(place.second).filename().string() + "'") != std::string::npos;
    });
  };
  return !damaged_.empty() && changed.size() <= damaged_.size() &&
         std::ranges::all_of(changed, is_damaged);
}

}  // namespace bitflock
