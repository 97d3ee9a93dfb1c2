#include "bitflock/base/digest.h"
#include "bitflock/base/replacing.h"
#include "bitflock/base/text.h"
#include "bitflock/report/compare_codecs.h"
#include "bitflock/report/page.h"
#include "bitflock/report/run_page.h"
#include "bitflock/run/run_folder.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

// The last line of a page, by which the command knows it for its own, and unchanged.
std::string seal_for(std::string_view page) {
  return fmt::format("<!-- bitflock report {} -->\n", digest(page));
}

bool is_sealed(const fs::path& file) {
  if (std::error_code missing; !fs::is_regular_file(file, missing)) return false;
  const std::string text = read_file(file, "page");
  const std::size_t size = text.size() - std::min(text.size(), seal_for("").size());
  return text.ends_with(seal_for(std::string_view(text).substr(0, size)));
}

bool holds_codec(const RunRecord& run) {
  return task_of(run.recipe.stages.back().settings).is_self_supervised &&
         fs::exists(run.folder / RunFolder::kModel);
}

// Codecs are scored anew, on the same images. Runs of other tasks are shown as they are stored.
Names codecs_among(const Job& job, std::vector<RunRecord>& runs) {
  Names folders;
  Names files;
  for (const std::string& input : job.inputs) {
    if (!fs::exists(input) && input.find(':') == std::string::npos)
      throw InputError("there is no run or file '{}'", input);
    (fs::is_directory(input) ? folders : files).push_back(input);
  }
  runs = RunRecord::all_in(folders);
  const bool all_code = std::ranges::all_of(runs, holds_codec);
  // Without their images, a moved run's own figures will do.
  if (files.empty() && job.data.empty() && (!all_code || !fs::exists(runs[0].recipe.data)))
    return {};
  if (!all_code && files.empty())
    throw InputError(
        "--data serves only to score codecs; other runs are reported as they are stored");
  Names codecs;
  for (const RunRecord& run : runs) codecs.push_back(run.folder);
  codecs.insert(codecs.end(), files.begin(), files.end());
  return codecs;
}

}  // namespace

std::string run_report(const Job& job, Fleet& fleet, Progress& progress) {
  if (!lower_case(fs::path(job.out).extension().string()).starts_with(".htm"))
    throw InputError("--out '{}' must end in .html", job.out);
  fleet.once([&] { require_free_file(job, is_sealed(job.out)); });
  std::vector<RunRecord> runs;
  Job scoring = job;
  scoring.inputs = Json::from_msgpack(fleet.once([&] {
                     return as_msgpack(codecs_among(job, runs));
                   })).get<Names>();
  const CodecComparison codecs =
      scoring.inputs.empty() ? CodecComparison{} : compare_codecs(scoring, fleet, progress);
  return fleet.once([&] {
    const std::string page =
        runs.empty() ? html_page("Codecs", codecs.html) : page_of_runs(runs, codecs.html);
    make_output_folder(fs::absolute(job.out).parent_path());
    write_file(job.out, page + seal_for(page));
    return fmt::format("{}wrote {}\n",
                       codecs.text.empty() ? text_table(overview_of(runs)) : codecs.text, job.out);
  });
}

}  // namespace bitflock
