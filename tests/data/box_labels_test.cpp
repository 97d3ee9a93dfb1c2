// What the classes and boxes in a detection dataset's files mean.

#include "bitflock/tasks/detect/box_classes.h"
#include "tests/data/box_data.h"

namespace bitflock {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

TEST_F(BoxData, EachFolderNumbersItsClassesByItsOwnList) {
  yolo("monday", "monday", 1);
  yolo("tuesday", "tuesday", 1);
  write("monday/classes.txt", "cat\ndog");
  write("tuesday/obj.names", "Dog\nfox\ncat");
  EXPECT_EQ(boxes(), "cat 40 15 60 35, dog 40 15 60 35");
  EXPECT_THAT(classes(), ElementsAre("cat", "dog", "fox"));
  yolo("friday", "friday", 1);
  EXPECT_THAT(boxes(), HasSubstr("number the classes differently"));
}

TEST_F(BoxData, AYamlMayRenameClassesButNotMoveThem) {
  yolo("images", "labels", 1);
  write("labels/classes.txt", "cat\ndog");
  write("data.yaml", "names: [chat, chien]");
  EXPECT_EQ(boxes(), "chat 40 15 60 35");
  write("data.yaml", "names: [dog, cat]");
  EXPECT_THAT(boxes(), HasSubstr("number the classes differently"));
}

TEST_F(BoxData, ClassesCountFromOneWhereAYamlSaysSo) {
  image("a.png");
  write("a.txt", "2 0.5 0.5 0.2 0.4");
  write("data.yaml", "names: [cat, dog]");
  EXPECT_THAT(boxes(), HasSubstr("if the labels count from 1"));
  write("data.yaml", "names: {1: cat, 2: dog}");
  EXPECT_EQ(boxes(), "dog 40 15 60 35");
}

TEST_F(BoxData, RowsOfManyFormsGiveTheSameBox) {
  image("a.png");
  for (const char* row :
       {"0 0,5 0,5 0,2 0,4", "0;0,5;0,5;0,2;0,4", "0,0.5,0.5,0.2,0.4", "0, 0.5, 0.5, 0.2, 0.4",
        "0 0.5 0.5 0.2 0.4 0.93", "0 0.5 0.5 0.2 0.4 0.45 0.4 2 0 0 0",
        "0 0.5 0.5 0.2 0.4 0.45 0.4 1", "0 0.5 0.3 0.6 0.5 0.5 0.7 0.4 0.5",
        "0 0.4 0.7 0.6 0.3 0.4 0.3 0.41 0.4 0.6 0.7\n0 0.4 0.3 0.6 0.3 0.5 0.7"}) {
    write("a.txt", row);
    EXPECT_THAT(boxes(), StartsWith("0 40 15 60 35")) << row;
  }
  write("a.txt", "0 0.5 0.5 0.2 0.4 1.57");
  EXPECT_THAT(boxes(), HasSubstr("line 1: its sixth field, 1.57, is no score"));
}

TEST_F(BoxData, KeypointsWithoutVisibilityAreToldFromPolygons) {
  image("a.png");
  const std::string row = "0 0.5 0.5 0.2 0.4 0.45 0.4 0.55 0.6\n";
  write("a.txt", row + row + row);
  EXPECT_THAT(boxes(), StartsWith("0 40 15 60 35"));
  write("a.txt", row);
  EXPECT_THAT(boxes(), HasSubstr("may be polygons, or boxes with keypoints"));
  write("data.yaml", "names: [cat]\nkpt_shape: [2, 2]");
  EXPECT_EQ(boxes(), "cat 40 15 60 35");
  write("data.yaml", "names: [cat]");
  EXPECT_EQ(boxes(), "cat 20 20 55 30");
}

TEST_F(BoxData, ANameInAnotherCaseIsTheSameClass) {
  image("a.png");
  write("a.xml", voc({"Blue", "blue", "blue", "Éclair", "éclair", "éclair", "K", "k"}));
  EXPECT_THAT(classes(), ElementsAre("K", "blue", "k", "éclair"));
  EXPECT_THAT(notes(), HasSubstr("1 object(s) called 'Blue' count as 'blue'"));
  write("a.xml", voc({"Stop_Sign"}));
  write("classes.txt", "car\nstop sign");
  EXPECT_EQ(boxes(), "stop sign 40 15 60 35");
}

TEST_F(BoxData, NamesAreUtf8UnlessXmlDeclaresOtherwise) {
  image("a.png");
  write("a.xml", R"(<?xml version="1.0" encoding="ISO-8859-1"?>)" + voc({"caf\xe9"}));
  EXPECT_THAT(classes(), ElementsAre("café"));
  write("a.xml", voc({"caf\xe9"}));
  EXPECT_THAT(boxes(), HasSubstr("a.xml', line 1: the class's name is not UTF-8"));
  write("a.json", coco({"a.png"}, "{\"id\": 1, \"name\": \"caf\xe9\"}"));
  EXPECT_THAT(boxes(), HasSubstr("a.json', line 1: it is not UTF-8"));
}

TEST_F(BoxData, CocoCategoriesAreJoinedByName) {
  const auto split = [&](const std::string& name, std::string_view categories) {
    image(name + "/a.png");
    write(name + "/labels.json", coco({"a.png"}, categories));
  };
  for (const char* name : {"train", "valid"}) {
    split(name, R"({"id": 0, "name": "cat", "supercategory": "none"},
                   {"id": 1, "name": "cat", "supercategory": "cat"})");
  }
  EXPECT_THAT(classes(), ElementsAre("cat"));
  split("valid", R"({"id": 1, "name": "dog"}, {"id": 2, "name": "Cat"}, {"id": 3, "name": "dog"})");
  EXPECT_THAT(classes(), ElementsAre("cat", "dog"));
  EXPECT_EQ(boxes(), "cat 40 15 60 35, dog 40 15 60 35");
  split("valid", R"({"id": 1, "name": "feline"})");
  EXPECT_THAT(boxes(), HasSubstr("category 1 is 'cat' in"));
}

TEST_F(BoxData, TheBoxesDecideWhatAStatedSizeMeans) {
  image("a.png");
  const auto read = [&](const Rect& box, Size stated, std::size_t count = 1) {
    write("a.xml", voc(Names(count, "cat"), box, stated));
    return boxes();
  };
  EXPECT_EQ(read({40, 15, 60, 35}, {25, 50}), "cat 40 15 60 35");
  EXPECT_EQ(read({80, 30, 120, 70}, {100, 200}), "cat 40 15 60 35");
  EXPECT_EQ(read({20, 10, 30, 20}, {25, 50}), "cat 40 20 60 40");
  EXPECT_THAT(read({40, 15, 60, 35}, {100, 200}, 9), StartsWith("cat 40 15 60 35"));
  EXPECT_THAT(read({40, 15, 60, 35}, {100, 200}), HasSubstr("states a size of 200x100"));
  EXPECT_THAT(read({15, 40, 35, 90}, {100, 50}), HasSubstr("states a size of 50x100"));
}

TEST_F(BoxData, BoxesInAnotherFormAreRefused) {
  yolo(".", "", 2);
  const auto read = [&](std::string_view box) {
    write("labels.json", coco({"0.png", "1.png"}, R"({"id": 1, "name": "cat"})", box));
    return counts();
  };
  EXPECT_THAT(read("60, 20, 90, 40"), HasSubstr("2 of 2 boxes reach past their images"));
  EXPECT_THAT(read("0.6, 0.4, 0.3, 0.4"), HasSubstr("if they are fractions"));
  EXPECT_EQ(read("1, 1, 100, 50"), "all 2/2");
}

TEST_F(BoxData, ClassesMeetTheModelsByOrderOnlyWithoutNames) {
  yolo(".", ".", 1);
  const auto first_label = [&](const char* names, const BoxClasses& model) {
    write("classes.txt", names);
    std::int64_t label = -1;
    const std::string error = error_of([&] {
      label = open_boxes(list_boxes(root), model, {}).splits.at("all").objects(0)[0].label;
    });
    return label < 0 ? error : std::to_string(label);
  };
  const BoxClasses model{{"bus", "motorbike", "traffic light"}};
  EXPECT_EQ(first_label("Traffic_Light\nBUS", model), "2");
  EXPECT_EQ(first_label("motorcycle", model), "1");
  EXPECT_EQ(first_label("1\n2\n3", model), "0");
  EXPECT_EQ(first_label("a\nb", {{"class0", "class1"}}), "0");
  EXPECT_EQ(first_label("a\nb", {{"0", "1"}, {}, false}), "0");
  EXPECT_THAT(first_label("bus\nmotorbike\nvan", model),
              HasSubstr("the model lacks (van), and the model has others (traffic light)"));
}

}  // namespace
}  // namespace bitflock
