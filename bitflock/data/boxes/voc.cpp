// Pascal VOC: an XML file for each image.

#include <pugixml.hpp>

#include "bitflock/base/activity.h"
#include "bitflock/base/nesting.h"
#include "bitflock/data/boxes/class_lists.h"
#include "bitflock/data/boxes/names.h"

namespace bitflock {
namespace {

class VocReader {
 public:
  explicit VocReader(const ClassLists& lists) : lists_(lists), listed_(lists.outermost_names()) {}

  void read(const fs::path& file) {
    const UsingFile use("reading", file);
    file_ = file;
    const std::string bytes = read_file(file, "label file");
    text_ = decode_text(bytes);
    ImageLabels image{file, {file.filename()}};
    if (!trimmed(text_).empty()) {
      if (text_.find("<annotation") == std::string::npos &&
          text_.find("<bndbox") == std::string::npos)
        return;
      if (const std::optional<std::size_t> line = line_of_too_many_elements(text_))
        refuse_label(file, *line, kNestedTooDeeply);
      pugi::xml_document document;
      const pugi::xml_parse_result parsed =
          document.load_buffer(text_.data(), text_.size(), pugi::parse_default,
                               text_ == bytes ? pugi::encoding_auto : pugi::encoding_utf8);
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

  LabelSet finished() {
    const std::map<std::string, std::string> classes = class_of_each_spelling();
    std::vector<std::string>& names = set_.classes.names = listed_;
    std::vector<std::int64_t> places(spellings_.size());
    // Classes that no list orders go by the alphabet.
    for (const auto& [name, spelling] : spellings_) {
      if (classes.at(name) == name && std::ranges::count(names, name) == 0) names.push_back(name);
    }
    for (const auto& [name, spelling] : spellings_) {
      places[spelling.number] = std::ranges::find(names, classes.at(name)) - names.begin();
      if (classes.at(name) != name)
        set_.notes.push_back(fmt::format("{} object(s) called '{}' count as '{}'", spelling.objects,
                                         name, classes.at(name)));
    }
    for (ImageLabels& image : set_.images) {
      for (Object& object : image.objects) object.label = places[object.label];
    }
    return std::move(set_);
  }

 private:
  struct Spelling {
    std::int64_t number;
    std::int64_t objects = 0;
  };

  // Names are typed by hand, so a class is its listed spelling or else its commonest. But single
  // letters that differ in case are the classes of text and of chess.
  [[nodiscard]] std::map<std::string, std::string> class_of_each_spelling() const {
    std::map<std::string, std::string> usual;  // by plain name
    for (const auto& [name, spelling] : spellings_) {
      std::string& best = usual.try_emplace(plain_name(name), name).first->second;
      if (spelling.objects > spellings_.at(best).objects) best = name;
    }
    for (const std::string& name : listed_) usual[plain_name(name)] = name;
    std::map<std::string, std::string> classes;
    for (const auto& [name, spelling] : spellings_) {
      const bool stands =
          listed_.empty() ? is_one_letter(name) : std::ranges::count(listed_, name) > 0;
      classes[name] = stands ? name : usual[plain_name(name)];
    }
    return classes;
  }

  static bool is_one_letter(const std::string& name) {
    return std::ranges::count_if(composed(name),
                                 [](unsigned char byte) { return byte >> 6U != 2; }) == 1;
  }

  std::int64_t number_of(const pugi::xml_node& object) {
    const std::string name(trimmed(object.child_value("name")));
    if (name.empty()) refuse(object.offset_debug(), "the object has no <name>");
    const auto [entry, is_new] = spellings_.try_emplace(name, Spelling{std::ssize(spellings_)});
    const std::ptrdiff_t offset = object.child("name").offset_debug();
    if (is_new && as_utf8(name) != name)
      refuse(offset, "the class's name is not UTF-8 text; save the file as UTF-8");
    if (is_new && !listed_.empty() && !lists_.has_name(name))
      refuse(offset, fmt::format("class '{}' is not in the list of classes", name));
    ++entry->second.objects;
    return entry->second.number;
  }

  [[noreturn]] void refuse(std::ptrdiff_t offset, std::string_view problem) const {
    refuse_label(file_, 1 + std::ranges::count(std::string_view(text_).substr(0, offset), '\n'),
                 problem);
  }

  Object object_in(const pugi::xml_node& object) {
    const std::int64_t label = number_of(object);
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
    const std::string difficult = lower_case(trimmed(object.child_value("difficult")));
    return {.box = {edge("xmin"), edge("ymin"), edge("xmax"), edge("ymax")},
            .label = label,
            .difficult = difficult == "true" || number_in(difficult) == 1.0};
  }

  const ClassLists& lists_;
  std::vector<std::string> listed_;
  std::map<std::string, Spelling> spellings_;
  LabelSet set_{.file_for_each = true};
  fs::path file_;
  std::string text_;
};

}  // namespace

LabelSet read_voc(const Paths& files, const ClassLists& lists) {
  VocReader reader(lists);
  for (const fs::path& file : files) reader.read(file);
  return reader.finished();
}

}  // namespace bitflock
