#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>

#include "bitflock/data/class_names.h"
#include "bitflock/data/copies.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

using Words = std::vector<std::string>;

// Listing reads no pixels, so a file's content may be anything.
class DataFolder : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "listing-XXXXXX";
    root = ::mkdtemp(pattern.data());
  }
  void TearDown() override { fs::remove_all(root); }

  void put(const std::string& name, const std::string& content) const {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content;
  }
  void only(const Words& names) const {
    fs::remove_all(root);
    for (const std::string& name : names) put(name, name);
  }

  // As "split: file=label ...", with a mask's path for its label.
  [[nodiscard]] std::string found(const Sought& sought = {}, const std::string& part = "") const {
    std::string text;
    for (const auto& [name, split] : list_data(part.empty() ? root : root / part, sought).splits) {
      text += (text.empty() ? "" : " ") + name + ":";
      for (std::size_t i = 0; i < split.files.size(); ++i) {
        text += " " + fs::path(split.files[i]).stem().string();
        for (const auto& [role, files] : split.maps)
          text += "=" + fs::path(files[i]).lexically_relative(root).string();
        if (split.labels.empty()) continue;
        const std::int64_t label = split.labels[i];
        text += "=" + (split.folders.empty() ? "#" + std::to_string(label) : split.folders[label]);
      }
    }
    return text;
  }

  fs::path root;
};

TEST_F(DataFolder, SplitsGoByManyNames) {
  const std::vector<Words> names = {{"seg_train/seg_train", "seg_test/seg_test", "test"},
                                    {"train", "eval", "val"},
                                    {"training_set", "TestSet", "test"},
                                    {"train2017", "val2017", "val"},
                                    {"pets/train", "pets/dev", "val"}};
  for (const Words& name : names) {
    only({name[0] + "/a/1.png", name[0] + "/b/2.png", name[1] + "/a/3.png", name[1] + "/b/4.png"});
    const std::string scored = name[2] + ": 3=a 4=b";
    EXPECT_EQ(found(), name[2] == "val" ? "train: 1=a 2=b " + scored : scored + " train: 1=a 2=b");
  }
}

TEST_F(DataFolder, ClassesMayBeCalledLikeSplits) {
  only({"bus/1.png", "car/2.png", "train/3.png"});
  EXPECT_EQ(found(), "all: 1=bus 2=car 3=train");
  only({"bullet_train/1.png", "cat/2.png", "dog/3.png", "test_tube/4.png"});
  EXPECT_EQ(found(), "all: 1=bullet_train 2=cat 3=dog 4=test_tube");
  only({"invalid/1.png", "valid/2.png"});
  EXPECT_EQ(found(), "all: 1=invalid 2=valid");
}

TEST_F(DataFolder, WhatIsLeftOutIsNamed) {
  only({"train/a/1.png", "train/a/2.ppm", "val/a/3.png", "extra/a/4.png", "cover.png"});
  const Words notes = list_data(root).notes;
  ASSERT_EQ(notes.size(), 3);
  EXPECT_TRUE(notes[0].ends_with("/extra' is no split, and is left out"));
  EXPECT_TRUE(notes[1].ends_with("/cover.png'"));
  EXPECT_TRUE(notes[2].ends_with("/2.ppm'"));
}

TEST_F(DataFolder, ASplitThatMayBeMissingIsDoubted) {
  for (const std::string other : {"val/a/2.dcm", "test/notes.txt", "later/a/2.png"}) {
    only({"train/a/1.png", other});
    EXPECT_NE(list_data(root).split_error.find(other.substr(0, other.find('/')) + "'"),
              std::string::npos);
  }
  only({"train/a/1.png", "out/predictions.json", "out/1.png", "docs/notes.txt"});
  EXPECT_EQ(list_data(root).split_error, "");
}

TEST_F(DataFolder, TablesGiveLabels) {
  for (const char* table : {"id,breed\n1,cat\n2,dog\n3,Cat\n4,dog\n",
                            "\xef\xbb\xbfsep=;\r\nLabel;File\r\n;\r\ncat;1.jpg\r\ndog;2.jpg\r\n"
                            "cat;3.jpg\r\ndog;4.jpg\r\n;\r\n",
                            ",image,age,class\n0,1.png,7,cat\n1,2.png,7,dog\n2,3.png,8,cat\n"
                            "3,4.png,8,\"dog\"",
                            "C:\\pets\\1.png cat\nC:\\pets\\2.png dog\n3.png cat 0 0\n4.png  dog\n",
                            "filename, cat, dog\n1.png, 1, 0\n2.png, 0, 1\n3.png,1,0\n4.png,0,1"}) {
    only({"images/1.png", "images/2.png", "images/3.png", "images/4.png"});
    put("labels.csv", table);
    EXPECT_EQ(found(), "all: 1=cat 2=dog 3=cat 4=dog") << table;
    EXPECT_EQ(found({}, "images"), "all: 1=cat 2=dog 3=cat 4=dog") << table;
  }
}

TEST_F(DataFolder, TablesKeepToTheirSplits) {
  only({"train/1.png", "train/2.png", "test/1.png", "test/2.png"});
  put("trainLabels.csv", "id,label\n1,1\n2,0\n");
  put("sample_submission.csv", "id,label\n1,0\n2,0\n");
  EXPECT_EQ(found(), "test: 1 2 train: 1=#1 2=#0");

  only({"train/a/1.png", "train/b/2.png", "val/x.JPEG", "val/y.JPEG"});
  put("LOC_val_solution.csv", "ImageId,PredictionString\nx,b 1 2 3 4\ny,a 1 2 3 4 a 5 6 7 8\n");
  EXPECT_EQ(found(), "train: 1=a 2=b val: x=b y=a");

  only({"images/1.png", "images/2.png", "images/3.png", "images/4.png"});
  put("train.txt", "images/1.png 0\nimages/3.png 1\n");
  put("val.txt", "images/2.png 1\nimages/4.png 0\n");
  EXPECT_EQ(found(), "train: 1=#0 3=#1 val: 2=#1 4=#0");
  EXPECT_EQ(found({.maps = true}, "val.txt"), "all: 2=#1 4=#0");

  only({"1.png", "2.png", "3.png"});
  put("index.csv", "file,label,split\n1.png,a,train\n2.png,b,valid\n3.png,b,train\n");
  EXPECT_EQ(found(), "train: 1=a 3=b val: 2=b");
}

TEST_F(DataFolder, ATableThatCannotBeUsedSaysWhy) {
  const std::vector<Words> tables = {
      {"file,label\n1.png,a\n1.png,b\n2.png,a\n", "has the labels 'a' and 'b'"},
      {"file,label\n1.png,a\n2.png,b\n", "no label for 2 of 4 images"},
      {"file,sex,kind\n1.png,m,a\n2.png,f,a\n3.png,m,b\n4.png,f,b\n", "unclear which column"}};
  for (const Words& table : tables) {
    only({"1.png", "2.png", "3.png", "4.png"});
    put("labels.csv", table[0]);
    EXPECT_NE(list_data(root).label_error.find(table[1]), std::string::npos) << table[1];
    EXPECT_EQ(found(), "all: 1 2 3 4");
  }
}

TEST_F(DataFolder, OtherTablesAreNoLabels) {
  only({"1.png", "2.png", "3.png"});
  put("results.csv", "epoch,loss\n1,3\n2,3\n3,2\n");
  put("captions.csv", "image,caption\n1.png,a cat\n2.png,a dog\n3.png,two dogs\n");
  put("sums.txt", "0a1b  1.png\n2c3d  2.png\n4e5f  3.png\n");
  EXPECT_EQ(found(), "all: 1 2 3");
  EXPECT_EQ(list_data(root).label_error, "");
}

TEST_F(DataFolder, ListsOfPairsMayComeFromASpreadsheet) {
  for (const char* list : {"mask,image\nb/1.png,a/1.png\nb/2.png,a/2.png\n",
                           "image,mask\r\na/1.png,b/1.png\r\n,\r\na/2.png,b/2.png\r\n,\r\n",
                           "sep=;\nid;\"Mask path\";Image\n7;b/1.png;a/1.png\n8;b/2.png;a/2.png"}) {
    only({"a/1.png", "a/2.png", "b/1.png", "b/2.png"});
    put("val.csv", list);
    EXPECT_EQ(found({.maps = true}), "val: 1=b/1.png 2=b/2.png") << list;
  }
  only({"images/1.png", "masks/1.png"});
  put("val.csv", "masks/1.png,images/1.png");
  EXPECT_EQ(found({.maps = true}), "val: 1=masks/1.png");
}

TEST_F(DataFolder, MasksHaveTheSameSplits) {
  only({"train/images/1.png", "train/masks/1.png", "eval/images/2.png", "eval/masks/2.png"});
  EXPECT_EQ(found({.maps = true}), "train: 1=train/masks/1.png val: 2=eval/masks/2.png");
  fs::rename(root / "eval", root / "later");
  EXPECT_TRUE(list_data(root, {.maps = true}).split_error.ends_with("2.png' lies in no split"));
}

TEST_F(DataFolder, ClassesKeepTheirNames) {
  for (const char* table :
       {"# label:color_rgb:parts:actions\nlane 1:1,2,3::\nlane 2:4,5,6:a,b:\ncar, (old):7,8,9::",
        "lane 1 1 2 3\nlane 2 4 5 6\ncar, (old) 7 8 9",
        "1 2 3\tlane 1\n4 5 6 lane 2\n7 8 9 car, (old)",
        "0,lane 1,1,2,3\n1,lane 2,4,5,6\n,,,,\n2,\"car, (old)\",7,8,9",
        "sep=,\nname,r,g,b\nlane 1,1,2,3\nlane 2,4,5,6\n\"car, (old)\",7,8,9"}) {
    put("labelmap.txt", table);
    const ClassTable read = ClassTable::read(root / "labelmap.txt");
    EXPECT_EQ(read.names, (Words{"lane 1", "lane 2", "car, (old)"})) << table;
    EXPECT_EQ(read.colours, (std::vector<std::uint32_t>{0x010203, 0x040506, 0x070809})) << table;
  }
}

TEST_F(DataFolder, CopiesAreFoundByTheirBytes) {
  // All have one size and one middle.
  const auto file = [&](const std::string& name, int content) {
    put(name, fmt::format("{:<9000}", content));
    return (root / name).string();
  };
  Words originals;
  for (int i = 0; i < 12; ++i) originals.push_back(file("train/" + std::to_string(i), i));
  const FileList files({file("val/a", 0), file("val/b", 50), file("val/c", 7), file("val/5", 5)});
  const std::map<std::size_t, std::string> expected = {
      {0, originals[0]}, {2, originals[7]}, {3, originals[5]}};
  EXPECT_EQ(find_copies(files, FileList(originals)), expected);
  EXPECT_EQ(find_copies(files, FileList(originals), {.files = 3}), expected);
}

TEST(ClassNames, MatchInAnyCaseUnlessThatTellsThemApart) {
  EXPECT_EQ(places_among({"écru", "sea lion", "ab", "AB"}, {"ÉCRU", "Sea_Lion", "AB", "Ab", "x"}),
            (std::vector<std::int64_t>{0, 1, 3, -1, -1}));
}

}  // namespace
}  // namespace bitflock
