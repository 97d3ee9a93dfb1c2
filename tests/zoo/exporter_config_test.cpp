#include "bitflock/zoo/exporter_config.h"

#include <gmock/gmock.h>

#include "bitflock/base/files.h"
#include "bitflock/zoo/hub.h"
#include "tests/support.h"

namespace bitflock {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::IsSupersetOf;
using Found = std::map<std::string, std::string>;

constexpr const char* kTimm = R"({"architecture": "resnet18", "label_names": ["cat", "dog"],
    "pretrained_cfg": {"input_size": [3, 160, 192], "crop_pct": 0.95, "crop_mode": "center",
                       "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}})";

class Configs : public testing::Test {
 protected:
  Configs() { fs::create_directories(folder / "onnx"); }
  ~Configs() override { fs::remove_all(folder); }

  [[nodiscard]] ExporterConfig read(const char* model = "model.onnx") const {
    return read_exporter_config((folder / model).string());
  }
  [[nodiscard]] Found of_config(std::string_view text) const {
    write_file(folder / "config.json", text);
    return read().settings;
  }
  [[nodiscard]] Found of_processor(std::string_view text) const {
    write_file(folder / "preprocessor_config.json", text);
    return read().settings;
  }
  [[nodiscard]] std::string refusal(std::string_view config,
                                    const char* model = "model.safetensors") const {
    write_file(folder / "config.json", config);
    return error_of([&] { fetch_weights((folder / model).string()); });
  }

  fs::path folder = fs::temp_directory_path() / fmt::format("bitflock-configs-{}", ::getpid());
};

TEST_F(Configs, TimmsGivesPreprocessingAndClasses) {
  EXPECT_EQ(of_config(kTimm), (Found{{"data.mean", "[0.1,0.2,0.3]"},
                                     {"data.std", "[0.4,0.5,0.6]"},
                                     {"data.channels", "rgb"},
                                     {"data.size", "[160,192]"},
                                     {"data.resize", "crop"},
                                     {"data.crop_ratio", "0.95"}}));
  EXPECT_EQ(read().source, "timm's config.json");
  EXPECT_THAT(read("onnx/model_fp16.onnx").classes, ElementsAre("cat", "dog"));
}

TEST_F(Configs, TimmsOlderFormIsFlat) {
  EXPECT_EQ(of_config("\xEF\xBB\xBF"
                      R"({"architecture": "x", "input_size": [1, 28, 28], "mean": [0.5],
                          "std": [0.25], "crop_pct": 1.0, "crop_mode": "squash"})"),
            (Found{{"data.mean", "[0.5]"},
                   {"data.std", "[0.25]"},
                   {"data.channels", "gray"},
                   {"data.size", "[28,28]"},
                   {"data.resize", "stretch"}}));
}

TEST_F(Configs, FiguresForOtherChannelsEstablishNothing) {
  EXPECT_EQ(of_config(R"({"architecture": "x", "model_args": {"in_chans": 1},
                          "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [1, 1, 1]}})"),
            (Found{{"data.channels", "gray"}}));
}

TEST_F(Configs, ProcessorsRescaleOffsetNormalizeAndFlip) {
  const std::vector<std::pair<const char*, Found>> cases = {
      {R"({"image_processor_type": "ViTImageProcessorFast"})",
       {{"data.mean", "[0.5,0.5,0.5]"}, {"data.size", "[224,224]"}, {"data.resize", "stretch"}}},
      {R"({"image_processor_type": "RTDetrImageProcessor", "image_mean": [0.4, 0.4, 0.4]})",
       {{"data.mean", "[0]"}, {"data.std", "[1]"}}},
      {R"({"do_rescale": false, "image_mean": [51, 102, 255], "image_std": 25.5,
           "do_flip_channel_order": true})",
       {{"data.mean", "[1,0.4,0.2]"}, {"data.std", "[0.1,0.1,0.1]"}, {"data.channels", "bgr"}}},
      {R"({"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": true,
           "rescale_factor": 0.00784313725490196, "image_mean": 0.2, "image_std": 0.5})",
       {{"data.mean", "[0.6]"}, {"data.std", "[0.125]"}}},
      {R"({"feature_extractor_type": "MobileViTFeatureExtractor", "size": 320, "crop_size": 256})",
       {{"data.std", "[1]"}, {"data.channels", "bgr"}, {"data.crop_ratio", "0.8"}}},
      {R"({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.9})",
       {{"data.size", "[224,224]"}, {"data.resize", "crop"}, {"data.crop_ratio", "0.9"}}},
      {R"({"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 384}})",
       {{"data.size", "[384,384]"}, {"data.resize", "stretch"}}},
      {R"({"image_processor_type": "New", "size": {"shortest_edge": 256}, "do_center_crop": true,
           "crop_size": {"height": 224, "width": 224}})",
       {{"data.size", "[224,224]"}, {"data.crop_ratio", "0.875"}}}};
  for (const auto& [text, expected] : cases)
    EXPECT_THAT(of_processor(text), IsSupersetOf(expected)) << text;
  EXPECT_FALSE(read().settings.contains("data.mean"));
  EXPECT_FALSE(of_processor(R"({"image_processor_type": "DetrImageProcessor", "size": 800})")
                   .contains("data.size"));
}

TEST_F(Configs, TheModelsTypeStandsInForTheProcessors) {
  write_file(folder / "config.json", R"({"model_type": "vit", "id2label": {"1": "b", "0": "a"}})");
  EXPECT_EQ(of_processor(R"({"size": 96})").at("data.std"), "[0.5,0.5,0.5]");
  EXPECT_THAT(read().classes, ElementsAre("a", "b"));
  write_file(folder / "config.json", R"({"model_type": "vit", "id2label": {"0": "LABEL_0"}})");
  EXPECT_THAT(read().classes, IsEmpty());
}

TEST_F(Configs, ThoseOfOtherKindsArePassedOver) {
  EXPECT_EQ(read().source, "");
  for (const char* text : {"// mine\n{", "[1]", R"({"mean": [0.5], "std": [0.5]})",
                           R"({"architecture": "unet", "input_size": 256})"})
    EXPECT_THAT(of_config(text), IsEmpty()) << text;
  EXPECT_THAT(of_processor(R"({"feature_extractor_type": "Wav2Vec2", "do_normalize": false})"),
              IsEmpty());
}

TEST_F(Configs, MalformedOnesAreNamed) {
  const auto error = [&](std::string_view text) {
    return error_of([&] { return of_config(text); });
  };
  EXPECT_THAT(error(std::string_view(kTimm).substr(0, 60)), HasSubstr("config.json': it is not"));
  EXPECT_THAT(error(R"({"pretrained_cfg": {"std": [1, 0, 1]}})"), HasSubstr("std must be above"));
  EXPECT_THAT(error(R"({"pretrained_cfg": {"mean": "0.5"}})"), HasSubstr("its mean must be"));
}

TEST_F(Configs, AmongSeveralModelsOneMustHaveTheirName) {
  write_file(folder / "config.json", kTimm);
  for (const char* name : {"mine.onnx", "mine_fp16.onnx", "mine.pth"})
    write_file(folder / name, "");
  EXPECT_EQ(read("mine.onnx").classes.size(), 2);
  write_file(folder / "yolo.onnx", "");
  EXPECT_EQ(read("mine.onnx").source, "");
  EXPECT_EQ(read("resnet18.a1_in1k.onnx").classes.size(), 2);
}

TEST_F(Configs, OtherNetworksAreRefusedByName) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"architecture": "resnetaa50"})", "resnetaa50"},
      {R"({"architecture": "resnet18_new", "pretrained_cfg": {}})", "resnet18_new"},
      {R"({"architecture": "resnet50", "global_pool": "max"})", "global_pool"},
      {R"({"architecture": "resnet18", "model_args": {"output_stride": 8}})", "output_stride to 8"},
      {R"({"architecture": "mobilenetv2_100", "model_args": {"act_layer": "relu"}})", "act_layer"},
      {R"({"architecture": "mobilenetv2_100", "model_args": {"pad_type": "same"}})", "pad_type"},
      {R"({"model_type": "resnet", "downsample_in_bottleneck": true})", "downsample_in_bottle"}};
  for (const auto& [text, named] : cases) EXPECT_THAT(refusal(text), HasSubstr(named));
  EXPECT_THAT(refusal("{}", "resnetblur50-84f4748f.pth"), HasSubstr("their name"));
  for (const char* text :
       {kTimm, R"({"architecture": "ResNet-18 for flowers", "num_classes": 5})",
        R"({"architecture": "resnet50.tv_in1k", "global_pool": "", "num_classes": 0})",
        R"({"architecture": "resnet50", "model_args": {"drop_path_rate": 0.1, "act_layer": "relu",
            "num_classes": 3, "global_pool": "avg", "aa_layer": null}})"})
    EXPECT_EQ(refusal(text), "no error");
}

TEST_F(Configs, OneThatMayBeOfTheseWeightsRefusesThem) {
  const char* blurred = R"({"architecture": "resnetblur18", "pretrained_cfg": {}})";
  write_file(folder / "last.pth", "");
  EXPECT_THAT(refusal(blurred, "best.pth"), HasSubstr("resnetblur18"));
  EXPECT_EQ(refusal(R"({"architecture": "vit_tiny", "pretrained_cfg": {}})", "best.pth"),
            "no error");
  write_file(folder / "model.safetensors", "");
  EXPECT_EQ(refusal(blurred, "best.pth"), "no error");
}

}  // namespace
}  // namespace bitflock
