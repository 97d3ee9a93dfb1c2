// Redmon and Farhadi's YOLOv3, layer for layer as Darknet has it.

#include "bitflock/zoo/darknet.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

class Cfg {
 public:
  Cfg(const ZooRequest& request, const char* anchors)
      : request_(request),
        anchors_(anchors),
        text_(fmt::format("[net]\nchannels={}\nheight={}\nwidth={}\n", request.channels,
                          request.height, request.width)) {}

  /// Returns the layer's number.
  int add(const std::string& section) {
    text_ += section + "\n";
    return layers_++;
  }
  int conv(int filters, int size, int stride = 1) {
    return add(
        fmt::format("[convolutional]\nbatch_normalize=1\nfilters={}\nsize={}\nstride={}\npad="
                    "1\nactivation=leaky",
                    filters, size, stride));
  }
  void head(int filters, int level) {
    conv(filters, 3);
    add(fmt::format("[convolutional]\nfilters={}\nsize=1\nactivation=linear",
                    3 * (5 + request_.classes)));
    add(fmt::format("[yolo]\nmask={},{},{}\nanchors={}\nclasses={}", 3 * level, 3 * level + 1,
                    3 * level + 2, anchors_, request_.classes));
  }
  /// From before the last head to the next finer grid.
  void climb(int filters, int lateral) {
    add("[route]\nlayers=-4");
    conv(filters, 1);
    add("[upsample]\nstride=2");
    add(fmt::format("[route]\nlayers=-1,{}", lateral));
  }
  [[nodiscard]] Graph built() const {
    return build_darknet(parse_cfg(text_, "the built-in model"), "", "", request_.key);
  }

 private:
  const ZooRequest& request_;
  const char* anchors_;
  std::string text_;
  int layers_ = 0;
};

}  // namespace

Graph build_yolov3(const ZooRequest& request) {
  Cfg cfg(request, "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326");
  std::vector<int> stage_ends;
  int width = 32;
  cfg.conv(width, 3);
  for (const int blocks : {1, 2, 8, 8, 4}) {
    width *= 2;
    stage_ends.push_back(cfg.conv(width, 3, 2));
    for (int block = 0; block < blocks; ++block) {
      cfg.conv(width / 2, 1);
      cfg.conv(width, 3);
      stage_ends.back() = cfg.add("[shortcut]\nfrom=-3");
    }
  }
  for (int level = 2; level >= 0; --level, width /= 2) {
    if (level < 2) cfg.climb(width / 2, stage_ends[level + 2]);
    for (int layer = 0; layer < 5; ++layer)
      cfg.conv(layer % 2 == 0 ? width / 2 : width, layer % 2 == 0 ? 1 : 3);
    cfg.head(width, level);
  }
  return cfg.built();
}

Graph build_yolov3_tiny(const ZooRequest& request) {
  Cfg cfg(request, "10,14,23,27,37,58,81,82,135,169,344,319");
  int lateral = 0;
  for (int width = 16; width <= 512; width *= 2) {
    const int layer = cfg.conv(width, 3);
    if (width == 256) lateral = layer;
    cfg.add(fmt::format("[maxpool]\nsize=2\nstride={}", width < 512 ? 2 : 1));
  }
  cfg.conv(1024, 3);
  cfg.conv(256, 1);
  cfg.head(512, 1);
  cfg.climb(128, lateral);
  cfg.head(256, 0);
  return cfg.built();
}

}  // namespace bitflock
