// Pascal VOC: an XML file for each image.

#include <map>
#include <pugixml.hpp>

#include "bitflock/base/activity.h"
#include "bitflock/base/error.h"
#include "bitflock/base/nesting.h"
#include "bitflock/base/text.h"
#include "bitflock/data/boxes/labels.h"

namespace bitflock {
namespace {

class VocReader {
 public:
  explicit VocReader(const std::vector<std::string>& listed) : is_listed_(!listed.empty()) {
    for (const std::string& name : listed) numbers_.emplace(name, std::ssize(numbers_));
  }

  void read(const fs::path& file) {
    const UsingFile use("reading", file);
    file_ = file;
    text_ = decode_text(read_file(file, "label file"));
    ImageLabels image{file, {file.filename()}};
    if (!trimmed(text_).empty()) {
      if (text_.find("<annotation") == std::string::npos &&
          text_.find("<bndbox") == std::string::npos)
        return;
      if (const std::optional<std::size_t> line = line_of_too_many_elements(text_))
        refuse_label(file, *line, kNestedTooDeeply);
      pugi::xml_document document;
      const pugi::xml_parse_result parsed = document.load_buffer(
          text_.data(), text_.size(), pugi::parse_default, pugi::encoding_utf8);
      if (!parsed)
        refuse(parsed.offset, fmt::format("it is not valid XML ({})", parsed.description()));
      const pugi::xml_node root = document.child("annotation");
      if (!root) return;
      image.names.emplace_back(trimmed(root.child_value("filename")));
      const auto side = [&](const char* name) {
        return whole_number_in(root.child("size").child_value(name)).value_or(0);
      };
      if (side("height") > 0 && side("width") > 0)
        image.declared = Size{side("height"), side("width")};
      for (const pugi::xml_node object : root.children("object"))
        image.objects.push_back(object_in(object));
    }
    set_.images.push_back(std::move(image));
  }

  // Classes that no list orders go by the alphabet.
  LabelSet finished() {
    std::vector<std::int64_t> places(numbers_.size());
    set_.classes.names.resize(numbers_.size());
    std::int64_t place = 0;
    for (const auto& [name, number] : numbers_)
      set_.classes.names[places[number] = is_listed_ ? number : place++] = name;
    for (ImageLabels& image : set_.images) {
      for (Object& object : image.objects) object.label = places[object.label];
    }
    return std::move(set_);
  }

 private:
  [[noreturn]] void refuse(std::ptrdiff_t offset, std::string_view problem) const {
    refuse_label(file_, 1 + std::ranges::count(std::string_view(text_).substr(0, offset), '\n'),
                 problem);
  }

  Object object_in(const pugi::xml_node& object) {
    const std::string name(trimmed(object.child_value("name")));
    if (name.empty()) refuse(object.offset_debug(), "the object has no <name>");
    if (is_listed_ && !numbers_.contains(name))
      refuse(object.child("name").offset_debug(),
             fmt::format("class '{}' is not in the list of classes", name));
    const auto edge = [&](const char* tag) {
      const pugi::xml_node node = object.child("bndbox").child(tag);
      if (!node)
        refuse(object.offset_debug(), fmt::format("the object has no <{}> in a <bndbox>", tag));
      const std::optional<double> value = number_in(node.child_value());
      if (!value)
        refuse(node.offset_debug(),
               fmt::format("<{}> is '{}', not a finite number", tag, node.child_value()));
      return *value;
    };
    return {{edge("xmin"), edge("ymin"), edge("xmax"), edge("ymax")},
            numbers_.try_emplace(name, std::ssize(numbers_)).first->second};
  }

  bool is_listed_;
  std::map<std::string, std::int64_t> numbers_;
  LabelSet set_{.file_for_each = true};
  fs::path file_;
  std::string text_;
};

}  // namespace

LabelSet read_voc(const Paths& files, const std::vector<std::string>& listed) {
  VocReader reader(listed);
  for (const fs::path& file : files) reader.read(file);
  return reader.finished();
}

}  // namespace bitflock
