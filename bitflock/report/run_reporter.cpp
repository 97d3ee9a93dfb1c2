#include "bitflock/report/run_reporter.h"

#include "bitflock/report/findings.h"
#include "bitflock/report/run_page.h"
#include "bitflock/report/tracker.h"

namespace bitflock {
namespace {

class RunReporter : public Tracker {
 public:
  RunReporter(ThreadPool& threads, Progress& progress) : Tracker(progress), threads_(threads) {}

  void write_findings(const RunFolder& folder, std::int64_t step, const Workspace& work,
                      const Exhibit& exhibit) override {
    const Json findings = findings_of(work, exhibit, threads_);
    write_file(folder.path() / RunFolder::kFindings, json_line(findings));
    add_samples(step, findings);
  }
  void write_page(const RunFolder& folder, const Json& summary) override {
    RunRecord record = RunRecord::read(folder.path(), summary);
    if (folder.is_successor()) record.name = fs::canonical(folder.home()).filename();
    write_file(folder.path() / RunFolder::kReport, page_of_runs({record}));
  }

 private:
  ThreadPool& threads_;
};

}  // namespace

std::unique_ptr<Reporter> run_reporter(ThreadPool& threads, Progress& progress) {
  return std::make_unique<RunReporter>(threads, progress);
}

}  // namespace bitflock
