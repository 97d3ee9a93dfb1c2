#include "bitflock/data/boxes/splits.h"

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

using Images = std::vector<std::size_t>;

class Divider {
 public:
  Divider(const LabelSet& set, const Matches& matches, const BoxFolder& folder,
          const Outline& outline)
      : set_(set), matches_(matches), folder_(folder), missing_(outline.missing) {
    splits_ = outline.splits;
    names_train_ = splits_.contains("train");
    adopt(by_names(), outline.from_yaml);
  }

  Division finished(bool one_file) {
    if (!one_file) {
      add_unlabelled_folders();
      add_missing_of_labels();
    }
    leave_out_unlabelled();
    require_images_to_score();
    const bool leaves_out = note_left_out();
    // Else `calibrate` would learn from the images that are to be scored.
    const bool awaits_train =
        !splits_.contains("train") && missing_.contains("train") && leaves_out;
    const bool is_for_training = splits_.size() == 1 && splits_.contains("train") && has_others_;
    if (splits_.size() == 1 && !awaits_train) splits_ = {{"all", splits_.begin()->second}};
    return {splits_, is_for_training, notes_};
  }

 private:
  [[nodiscard]] bool is_labelled(const std::string& split) const {
    return splits_.contains(split) &&
           std::ranges::any_of(splits_.at(split),
                               [&](std::size_t image) { return matches_.labels.contains(image); });
  }
  [[nodiscard]] bool can_score() const { return is_labelled("val") || is_labelled("test"); }
  [[nodiscard]] std::string name_of(std::size_t image) const { return folder_.images()[image]; }

  [[nodiscard]] std::set<std::size_t> taken() const {
    std::set<std::size_t> all;
    for (const auto& [split, images] : splits_) all.insert(images.begin(), images.end());
    return all;
  }

  [[nodiscard]] std::string split_of(const ImageLabels& labels) const {
    return folder_.split_in(set_.file_for_each ? labels.file.parent_path() : labels.file);
  }

  SplitImages by_names() {
    SplitImages splits;
    std::map<fs::path, std::string> labelled_folders;
    for (const auto& [image, claims] : matches_.labels) {
      const std::string& of_place = folder_.split_of(image);
      for (const auto& [named, labels] : claims) {
        std::string split = split_of(*labels);
        // One xView file may label the images of several splits.
        if (split.empty() || (!set_.lists_background && !of_place.empty())) split = of_place;
        names_train_ = names_train_ || split == "train";
        if (split.empty()) split = "train";
        splits[split].push_back(image);
        std::string& of_folder =
            labelled_folders.try_emplace(folder_.images()[image].parent_path(), split)
                .first->second;
        if (of_folder != split) of_folder = "train";
      }
    }
    for (std::size_t image = 0; image < folder_.images().size() && !set_.lists_background;
         ++image) {
      const auto found = labelled_folders.find(folder_.images()[image].parent_path());
      if (found != labelled_folders.end() && !matches_.labels.contains(image))
        splits[found->second].push_back(image);
    }
    return splits;
  }

  // An outline that has nothing to train on, or nothing to score, is completed by the names.
  void adopt(const SplitImages& named, bool from_yaml) {
    const std::set<std::size_t> outlined = taken();
    const bool scores = splits_.contains("val") || splits_.contains("test");
    const bool trains =
        splits_.contains("train") || (from_yaml && missing_.contains("train") && !splits_.empty());
    for (const auto& [split, images] : named) {
      if (split == "train" ? trains : scores) continue;
      for (const std::size_t image : images) {
        if (!outlined.contains(image)) splits_[split].push_back(image);
      }
    }
  }

  // Their being there says that the labelled images are not the whole dataset.
  void add_unlabelled_folders() {
    const std::set<std::size_t> in_splits = taken();
    SplitImages found;
    for (std::size_t image = 0; image < folder_.images().size(); ++image) {
      const std::string& split = folder_.split_of(image);
      if (!split.empty() && (split == "train" || names_train_) && !in_splits.contains(image) &&
          !matches_.labels.contains(image) && !folder_.is_derived(image))
        found[split].push_back(image);
    }
    splits_.merge(found);
  }

  void add_missing_of_labels() {
    for (const ImageLabels* labels : matches_.without_image) {
      const std::string split = split_of(*labels);
      if (!split.empty() && !splits_.contains(split) && !unseen_.contains(split))
        unseen_[split] =
            fmt::format("the {} images that '{}' labels are not there", split,
                        (set_.file_for_each ? labels->file.parent_path() : labels->file).string());
    }
  }

  void leave_out_unlabelled() {
    if (!is_labelled("train") && !can_score())
      throw InputError(
          "no image of the dataset's splits has labels, though '{}' has; correct the paths in its "
          "data.yaml or its lists",
          name_of(matches_.labels.begin()->first));
    if (splits_.contains("val") && !can_score() && !set_.withholds_val)
      throw InputError(
          "the {} val image(s), such as '{}', have no labels; add those, or move the images out of "
          "the dataset to have a tenth of the training images held out",
          splits_["val"].size(), name_of(splits_["val"].front()));
    for (const char* split : {"val", "test"}) {
      if (!splits_.contains(split) || is_labelled(split)) continue;
      notes_.push_back(fmt::format("the {} {} image(s) have no labels and are left out",
                                   splits_[split].size(), split));
      noted_.insert(splits_[split].begin(), splits_[split].end());
      splits_.erase(split);
      has_others_ = true;
    }
    if (splits_.contains("train") && !is_labelled("train"))
      notes_.push_back(
          fmt::format("the {} train image(s) have no labels", splits_["train"].size()));
  }

  void require_images_to_score() {
    for (const char* split : {"val", "test"}) {
      for (const auto* reasons : {&missing_, &unseen_}) {
        if (reasons->contains(split) && !can_score())
          throw InputError(
              "{}; add the images, or take that out of the dataset to have a tenth of the training "
              "images held out",
              reasons->at(split));
      }
    }
    for (const auto& [split, why] : missing_) notes_.push_back(why);
  }

  // Returns whether any image is left out.
  bool note_left_out() {
    const std::set<std::size_t> in_splits = taken();
    Images labelled;
    Images unlabelled;
    Images background;
    for (std::size_t image = 0; image < folder_.images().size(); ++image) {
      const bool has_labels = matches_.labels.contains(image);
      if (!in_splits.contains(image) && !noted_.contains(image))
        (has_labels ? labelled : unlabelled).push_back(image);
    }
    for (const auto& [split, images] : splits_) {
      if (!is_labelled(split)) continue;
      std::ranges::copy_if(images, std::back_inserter(background),
                           [&](std::size_t image) { return !matches_.labels.contains(image); });
    }
    for (const auto& [images, fate] :
         {std::pair(&labelled, "have labels, but are in no split and are left out"),
          {&unlabelled, "have no labels and are left out"},
          {&background, "have no labels and count as background"}}) {
      if (!images->empty())
        notes_.push_back(fmt::format("{} image(s) {}, such as '{}'", images->size(), fate,
                                     name_of(images->front())));
    }
    return !labelled.empty() || !unlabelled.empty();
  }

  const LabelSet& set_;
  const Matches& matches_;
  const BoxFolder& folder_;
  SplitImages splits_;
  // Why a split was not found: one that the outline names, and one that has labels.
  std::map<std::string, std::string> missing_;
  std::map<std::string, std::string> unseen_;
  bool names_train_ = false;  // else the training images are just those of no other split
  bool has_others_ = false;
  std::set<std::size_t> noted_;
  std::vector<std::string> notes_;
};

}  // namespace

Division divide(const LabelSet& set, const Matches& matches, const BoxFolder& folder,
                const Outline& outline, bool one_file) {
  return Divider(set, matches, folder, outline).finished(one_file);
}

}  // namespace bitflock
