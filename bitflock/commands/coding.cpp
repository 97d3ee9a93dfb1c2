// encode and decode, which take single images through a codec.

#include "bitflock/base/replacing.h"
#include "bitflock/base/text.h"
#include "bitflock/codec/image_coder.h"
#include "bitflock/commands/commands.h"
#include "bitflock/data/image_formats.h"
#include "bitflock/data/white_level.h"
#include "bitflock/tasks/codec/codec.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/workspace/model_file.h"

namespace bitflock {
namespace {

Model codec_of(const Job& job, Fleet& fleet) {
  Settings settings = job.settings;
  Model model{load_model(model_source(job), fleet).graph, runtime_for(settings, fleet)};
  require_trained(model.graph, job);
  if (!is_codec(model.graph))
    throw InputError(
        "model '{}' is no image codec; make one with 'bitflock train zoo:mbt2018-mean'", job.model);
  return model;
}

void write_output(const Job& job, std::string_view bytes) {
  make_output_folder(fs::absolute(job.out).parent_path());
  write_file(job.out, bytes);
}

}  // namespace

std::string run_encode(const Job& job, Fleet& fleet, Progress& /*progress*/) {
  fleet.once([&] { require_free_file(job); });
  const Model model = codec_of(job, fleet);
  return fleet.once([&] {
    Settings settings = job.settings;
    fill_from_metadata(settings, model.graph);
    settle_white(FileList(job.inputs), settings, fleet.voice());
    const Image image = image_files(FileList(job.inputs), ReadingOptions::of(settings))->load(0);
    const ImageCoder coder(model, fleet.threads());
    const std::string file = naming("encode", job.inputs.front(),
                                    [&] { return coder.encode(image, fleet.threads()).file; });
    write_output(job, file);
    return fmt::format(
        "wrote {}: {} bytes, {:.4f} bpp\n", job.out, file.size(),
        8 * static_cast<double>(file.size()) / static_cast<double>(image.height * image.width));
  });
}

std::string run_decode(const Job& job, Fleet& fleet, Progress& /*progress*/) {
  constexpr int kQuality = 95;
  const std::string& source = job.inputs.front();
  const std::string ending = lower_case(fs::path(job.out).extension().string());
  if (std::ranges::count(Names{".png", ".jpg", ".jpeg", ".webp", ".npy"}, ending) == 0)
    throw InputError("--out '{}' must end in .png, .jpg or .webp, or in .npy for the latents",
                     job.out);
  const std::string bytes = fleet.once([&] {
    require_free_file(job);
    return read_file(source, "coded image");
  });
  const Container container = naming("decode", source, [&] { return Container::parse(bytes); });
  const Model model = codec_of(job, fleet);
  return fleet.once([&] {
    const ImageCoder coder(model, fleet.threads());
    const at::Tensor latents = naming("decode", source, [&] { return coder.decode(container); });
    if (ending == ".npy") {
      write_output(job, serialize_npy(latents));
    } else if (const Image image = coder.draw(latents, container.size, fleet.threads());
               ending == ".png") {
      write_output(job, encode_png(image));
    } else {
      write_output(job,
                   ending == ".webp" ? encode_webp(image, kQuality) : encode_jpeg(image, kQuality));
    }
    return fmt::format("wrote {}: {} x {} pixels\n", job.out, container.size.width,
                       container.size.height);
  });
}

}  // namespace bitflock
