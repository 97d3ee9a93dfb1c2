// Which images a detection dataset has, in which splits, and with which label files.

#include <ctime>

#include "tests/data/box_data.h"

namespace bitflock {
namespace {

using testing::HasSubstr;

TEST_F(BoxData, SplitsAreKnownByManyNames) {
  for (const auto& [train, other, expected] :
       {std::tuple("seg_train", "seg_test", "test 2/2, train 3/3"),
        {"train", "eval", "train 3/3, val 2/2"},
        {"TrainSet", "ValidationSet", "train 3/3, val 2/2"},
        {"train_val", "test-dev", "test 2/2, train 3/3"},
        {"training", "dev", "train 3/3, val 2/2"}}) {
    clear();
    yolo(train, train, 3);
    yolo(other, other, 2);
    EXPECT_EQ(counts(), expected) << other;
  }
}

TEST_F(BoxData, AValPathThatIsNotThereIsRefused) {
  yolo("images/train", "labels/train", 3);
  yolo("images/more", "labels/more", 2);
  for (const std::string val : {"../valid/images", "/sets/night/images", "images/val"}) {
    write("data.yaml", "names: [cat]\ntrain: images/train\nval: " + val);
    EXPECT_THAT(counts(), HasSubstr("names '" + val + "' for val, but there are no such images"));
  }
  write("data.yaml", "names: [cat]\ntrain: /a/images/train\nval: /a/images/more\ntest: ../test");
  EXPECT_EQ(counts(), "train 3/3, val 2/2");
  write("data.yaml", "names: [cat]\ntrain: /sets/a/images\nval: /sets/a/images");
  EXPECT_EQ(counts(), "train 5/5, val 5/5");
}

TEST_F(BoxData, TrainingImagesDoNotStandInForAValSplit) {
  yolo("images/train", "labels/train", 3);
  EXPECT_EQ(counts(), "all 3/3");
  write("val.txt", "images/val/7.png");
  EXPECT_THAT(counts(), HasSubstr("val.txt' lists no image that is there"));
  fs::remove(root / "val.txt");
  write("labels/val/7.txt", kRow);
  EXPECT_THAT(counts(), HasSubstr("the val images that"));
  image("images/val/7.png");
  write("data.yaml", "names: [cat]\ntrain: images/train");
  EXPECT_EQ(counts(), "train 3/3, val 1/1");
  fs::remove_all(root / "labels/val");
  EXPECT_THAT(counts(), HasSubstr("7.png', have no labels"));
}

TEST_F(BoxData, ValImagesDoNotStandInForTheTrainingSplit) {
  yolo("images/val", "labels/val", 2);
  write("data.yaml", "names: [cat]\ntrain: images/trian\nval: images/val");
  EXPECT_EQ(counts(), "all 2/2");
  yolo("images/first", "labels/first", 1, 9);
  EXPECT_EQ(counts(), "val 2/2");
  EXPECT_THAT(notes(), HasSubstr("1 image(s) have labels, but are in no split"));
  yolo("images/train", "", 3, 4);
  EXPECT_EQ(counts(), "train 3/0, val 2/2");
}

TEST_F(BoxData, ListsMayHaveLongerNamesOrNameOnlyVal) {
  yolo("obj", "obj", 5);
  write("val.txt", "obj/3.png\nobj/4.png");
  EXPECT_EQ(counts(), "train 3/3, val 2/2");
  fs::rename(root / "val.txt", root / "2007_val.txt");
  write("2007_train.txt", "obj/0.png");
  EXPECT_EQ(counts(), "train 1/1, val 2/2");
}

TEST_F(BoxData, DatasetsSideBySideAreJoined) {
  for (const std::string year : {"VOC2007", "VOC2012"}) {
    yolo(year + "/JPEGImages", "", 4);
    for (int i = 0; i < 4; ++i) write(fmt::format("{}/Annotations/{}.xml", year, i), voc({"cat"}));
    write(year + "/ImageSets/Main/trainval.txt", "0\n1\n2");
    write(year + "/ImageSets/Main/val.txt", "2");
    write(year + "/ImageSets/Layout/val.txt", "3");
  }
  EXPECT_EQ(counts(), "train 4/4, val 2/2");
  clear();
  for (const auto& [set, names] : {std::pair("a", "[cat, dog]"), {"b", "[dog, cat]"}}) {
    yolo(fmt::format("{}/valid/images", set), fmt::format("{}/valid/labels", set), 1);
    write(fmt::format("{}/data.yaml", set), fmt::format("val: ../valid/images\nnames: {}", names));
  }
  EXPECT_EQ(boxes(), "cat 40 15 60 35, dog 40 15 60 35");
}

TEST_F(BoxData, TheFileThatSplitsWereCutFromDoesNotHideThem) {
  yolo("images", "", 3);
  write("all.json", coco({"0.png", "1.png", "2.png"}));
  write("train.json", coco({"0.png", "1.png"}));
  write("val.json", coco({"2.png"}));
  EXPECT_EQ(counts(), "train 2/2, val 1/1");
  fs::rename(root / "train.json", root / "instances_train.json");
  EXPECT_EQ(counts(), "train 2/2, val 1/1");
}

TEST_F(BoxData, TheFormatThatCoversAllImagesIsRead) {
  yolo("images/train2017", "labels/train2017", 3);
  yolo("images/val2017", "labels/val2017", 2, 5);
  write("annotations/instances_val2017.json", coco({"5.png", "6.png"}));
  EXPECT_EQ(counts(), "train 3/3, val 2/2");
  fs::remove_all(root / "labels/val2017");
  EXPECT_THAT(counts(), HasSubstr("only in the format of"));
}

TEST_F(BoxData, LabelsThatMissTheirImagesAreRefused) {
  yolo("images", "labels", 30);
  yolo("images", "", 1, 50);
  write("labels/99.txt", kRow);
  EXPECT_EQ(counts(), "all 31/30");
  EXPECT_THAT(notes(), HasSubstr("1 labelled image(s) are not there"));
  EXPECT_THAT(notes(), HasSubstr("1 image(s) have no labels and count as background"));
  fs::rename(root / "labels/1.txt", root / "labels/1.png.txt");
  EXPECT_EQ(counts(), "all 31/30");
  fs::rename(root / "labels/2.txt", root / "labels/img_002.txt");
  EXPECT_THAT(counts(), HasSubstr("match no image, such as those in"));
  for (const int matching : {4, 0}) {
    clear();
    yolo("images", "labels", matching);
    yolo("images", "", 3, 10);
    for (const std::string name : {"a", "b", "c"}) write("labels/" + name + ".txt", kRow);
    EXPECT_THAT(counts(), HasSubstr("the labels of 3 image(s) match no image"));
  }
}

TEST_F(BoxData, LabelsAreNotGivenToANamesake) {
  yolo("day/images", "day/labels", 2);
  yolo("night/images", "night/labels", 2);
  image("day/images/2.png");
  write("night/labels/2.txt", kRow);
  write("day/labels/5.txt", "");
  image("night/images/5.png");
  EXPECT_THAT(counts(), HasSubstr("match no image"));
  clear();
  yolo("infrared", "", 2);
  yolo("visible", "boxes", 2);
  EXPECT_THAT(counts(), HasSubstr("0.txt' may mean"));
  write("data.yaml", "names: [cat]\nval: visible");
  EXPECT_EQ(counts(), "all 2/2");
}

TEST_F(BoxData, TwoFilesMayNotDisagreeAboutAnImage) {
  image("a.png");
  write("first.json", coco({"a.png"}));
  write("second.json", coco({"a.png"}));
  EXPECT_EQ(counts(), "all 1/1");
  write("second.json", coco({"a.png"}, R"({"id": 1, "name": "cat"})", "1, 1, 9, 9"));
  EXPECT_THAT(counts(), HasSubstr("different boxes"));
}

TEST_F(BoxData, OnlyWhatPredictWroteIsLeftOut) {
  write("predictions.json", R"({"format": 1, "predictions": [{"image": "/elsewhere/0.png"}]})");
  yolo(".", "", 2);
  yolo("pictures", "", 2);
  write("yolo/0.txt", "0 0.5 0.5 0.2 0.4 0.9\n");
  write("yolo/1.txt", "");
  write("xview/0.png.txt", "1 1 9 9 11 0.9\n");
  EXPECT_EQ(counts(), "");
  // The user's own folders of these names.
  fs::remove(root / "0.png");
  fs::remove(root / "1.png");
  write("yolo/0.txt", kRow);
  write("predictions.json", R"({"format": 1, "predictions": [{"image": "pictures/0.png"}]})");
  EXPECT_EQ(counts(), "all 2/1");
}

TEST_F(BoxData, RepeatedNamesTakeNoLongerToList) {
  constexpr int kClips = 600;
  const auto time_for = [&](bool repeated) {
    clear();
    for (int clip = 0; clip < kClips; ++clip)
      yolo(fmt::format("clip{}/images", clip), fmt::format("clip{}/labels", clip), 1,
           repeated ? 0 : clip);
    const std::clock_t start = std::clock();
    EXPECT_EQ(counts(), fmt::format("all {0}/{0}", kClips));
    return std::clock() - start;
  };
  EXPECT_LT(time_for(true), 3 * time_for(false));
}

}  // namespace
}  // namespace bitflock
