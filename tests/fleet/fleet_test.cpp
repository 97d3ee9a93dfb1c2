#include "bitflock/fleet/fleet.h"

#include <gmock/gmock.h>

#include <barrier>
#include <bit>
#include <future>

#include "tests/support.h"

namespace bitflock {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// Workers as threads of this process. Whole commands test the same verbs over MPI.
class ThreadTransport : public Transport {
 public:
  struct Board {
    explicit Board(int workers)
        : arrived(workers),
          buffers(workers),
          parts(workers),
          hosts(workers, "here"),
          sent(workers) {}
    std::barrier<> arrived;
    std::vector<const std::byte*> buffers;
    std::vector<const Parts*> parts;
    Names hosts;
    std::vector<std::atomic<std::int64_t>> sent;  // by each worker, in all_to_all
    std::atomic<std::int64_t> gathered = 0;
  };

  ThreadTransport(Board& board, int rank) : board_(board), rank_(rank) {}
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const Names& hosts() const override { return board_.hosts; }
  [[noreturn]] void abort(const std::string& message) override { throw std::logic_error(message); }

  void all_gather(std::byte* buffer, const Parts& parts) override {
    exchange(buffer, parts, buffer, parts, false);
  }
  void all_to_all(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                  const Parts& parts) override {
    exchange(sent, sent_parts, received, parts, true);
  }

 private:
  void exchange(const std::byte* sent, const Parts& sent_parts, std::byte* received,
                const Parts& parts, bool addressed) {
    board_.buffers[rank_] = sent;
    board_.parts[rank_] = &sent_parts;
    board_.arrived.arrive_and_wait();
    for (int from = 0; from < size(); ++from) {
      const int part = addressed ? rank_ : from;
      EXPECT_EQ(board_.parts[from]->sizes[part], parts.sizes[from]);
      if (from != rank_) {
        board_.sent[from] += addressed ? parts.sizes[from] : 0;
        board_.gathered += addressed ? 0 : parts.sizes[from];
      }
      if (addressed || from != rank_) {
        std::copy_n(board_.buffers[from] + board_.parts[from]->offsets[part], parts.sizes[from],
                    received + parts.offsets[from]);
      }
    }
    board_.arrived.arrive_and_wait();
  }

  Board& board_;
  int rank_;
};

struct JobEnding {
  std::vector<int> statuses;
  Names messages;
  Ints bytes_sent;  // with an even share of those that were gathered, as in a ring
};

JobEnding run_on(int workers, int threads, const std::function<void(Fleet&, int rank)>& program,
                 bool apart = false) {
  ThreadTransport::Board board(workers);
  if (apart) board.hosts.front() = "there";  // only then do parts travel early on any machine
  JobEnding ending{std::vector<int>(workers)};
  std::vector<std::jthread> running;
  for (int rank = 0; rank < workers; ++rank) {
    running.emplace_back([&, rank] {
      Fleet fleet(std::make_unique<ThreadTransport>(board, rank), threads);
      ending.statuses[rank] =
          fleet.run([&] { program(fleet, rank); },
                    [&](int, const auto& text) { ending.messages.push_back(text); });
    });
  }
  running.clear();
  for (const auto& sent : board.sent) ending.bytes_sent.push_back(sent + board.gathered / workers);
  return ending;
}

auto one_batch(Fleet& fleet, std::int64_t slices) {
  return fleet.stream(
      1, [=](std::int64_t) { return slices; },
      [](std::int64_t, std::int64_t slice) { return slice; });
}

// Magnitudes that differ widely, so that any other order of additions changes the bits.
at::Tensor slice_result(std::int64_t slice) {
  return noise({13}, slice) * (noise({13}, 1000 + slice) * 3).exp();
}

at::Tensor serial_tree(std::int64_t begin, std::int64_t count) {
  if (count == 1) return slice_result(begin);
  const auto left =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(count - 1)));
  return serial_tree(begin, left) + serial_tree(begin + left, count - left);
}

TEST(Fleet, SumsAsASerialTreeBitForBit) {
  for (int workers = 1; workers <= 16; ++workers) {
    const JobEnding ending = run_on(workers, 1 + workers % 3, [&](Fleet& fleet, int) {
      for (std::int64_t slices = 1; slices <= 64; ++slices) {
        EXPECT_TRUE(
            fleet.sum(one_batch(fleet, slices).next(), slice_result).equal(serial_tree(0, slices)))
            << slices << " slices on " << workers << " workers";
      }
    });
    EXPECT_THAT(ending.statuses, Each(0));
  }
}

TEST(Fleet, SumsPartsAlikeAndLeavesTheSlicesResultsAsTheyAre) {
  std::vector<at::Tensor> results;
  for (int slice = 0; slice < 11; ++slice) results.push_back(slice_result(slice));
  for (int workers = 1; workers <= 13; workers += 2) {
    const JobEnding ending = run_on(
        workers, 2,
        [&](Fleet& fleet, int) {
          const auto compute = [&](std::int64_t slice, const Fleet::Emit& emit) {
            for (const std::size_t part : {1, 0, 2}) emit(part, results[slice]);
          };
          for (const at::Tensor& total :
               fleet.sum_parts(one_batch(fleet, 11).next(), {0, 0, 0}, compute))
            EXPECT_TRUE(total.equal(serial_tree(0, 11)));
        },
        workers % 4 == 3);
    EXPECT_THAT(ending.statuses, Each(0));
  }
}

TEST(Fleet, EachRowIsSummedAndUpdatedOnceAndAllGetIt) {
  for (int workers = 1; workers <= 16; ++workers) {
    std::atomic<std::int64_t> updated = 0;
    const JobEnding ending = run_on(workers, 1 + workers % 3, [&](Fleet& fleet, int) {
      const auto compute = [](std::int64_t slice, const Fleet::Emit& emit) {
        emit(0, slice_result(slice).repeat_interleave(2));
      };
      const at::Tensor sums =
          fleet.sum_parts(one_batch(fleet, 11).next(), {13}, compute)[0].view({13, 2});
      const at::Tensor weights = at::zeros({13, 2});
      fleet.update_rows({weights}, [&](std::size_t, Share rows) {
        weights.slice(0, rows.begin, rows.end).add_(sums.slice(0, rows.begin, rows.end));
        updated += rows.size();
      });
      EXPECT_TRUE(weights.flatten().equal(serial_tree(0, 11).repeat_interleave(2))) << workers;
    });
    EXPECT_THAT(ending.statuses, Each(0));
    EXPECT_EQ(updated, 13);
  }
}

TEST(Fleet, AnEarlyPartTravelsBetweenHostsWhileTheLanesStillCompute) {
  const JobEnding ending = run_on(
      2, 1,
      [](Fleet& fleet, int) {
        fleet.sum_parts(
            one_batch(fleet, 2).next(), {0, 0}, [](std::int64_t slice, const Fleet::Emit& emit) {
              std::promise<void> sent;
              std::array<float, 4> values{};
              emit(0, at::from_blob(values.data(), {4}, [&](void*) { sent.set_value(); }));
              sent.get_future().wait();  // the fleet lets go of a part once it has been exchanged
              emit(1, slice_result(slice));
            });
      },
      true);
  EXPECT_THAT(ending.statuses, Each(0));
}

TEST(Fleet, AWorkerSendsAGradientForEachOfItsSubtreesAndOneMore) {
  constexpr std::int64_t kFloats = 100000;
  constexpr std::int64_t kSlices = 29;
  for (const int workers : {2, 3, 7, 16}) {
    const JobEnding ending = run_on(workers, 1, [&](Fleet& fleet, int) {
      fleet.sum(one_batch(fleet, kSlices).next(), [&](std::int64_t) { return at::ones(kFloats); });
    });
    for (int rank = 0; rank < workers; ++rank) {
      const std::int64_t subtrees = std::ssize(subtrees_of(Share::of(kSlices, rank, workers)));
      EXPECT_THAT(ending.bytes_sent[rank],
                  testing::AllOf(testing::Ge(4 * kFloats * subtrees / 2),
                                 testing::Le(4 * kFloats * (subtrees + 1))));
    }
  }
}

TEST(TreeSum, HoldsAsManyGradientsAsTheSliceCountHasBits) {
  for (const std::int64_t slices : {1, 6, 255, 256, 1000}) {
    TreeSum tree(Merge::add);
    for (std::int64_t slice = 0; slice < slices; ++slice) tree.add({slice, 1}, at::ones(1));
    EXPECT_EQ(tree.take_subtrees().size(), std::popcount(static_cast<std::uint64_t>(slices)));
  }
}

TEST(Fleet, MergesByMinimumAndMaximum) {
  const JobEnding ending = run_on(4, 2, [](Fleet& fleet, int) {
    const auto signed_pair = [](std::int64_t slice) { return int_tensor({slice, -slice}); };
    EXPECT_THAT(to_ints(fleet.sum(one_batch(fleet, 7).next(), signed_pair, Merge::max)),
                ElementsAre(6, 0));
    EXPECT_THAT(to_ints(fleet.sum(one_batch(fleet, 7).next(), signed_pair, Merge::min)),
                ElementsAre(0, -6));
  });
  EXPECT_THAT(ending.statuses, Each(0));
}

TEST(Fleet, ASweepGathersEverySliceOnceAndInOrder) {
  for (const int workers : {1, 3, 11}) {
    std::atomic<int> loads = 0;
    run_on(workers, 2, [&](Fleet& fleet, int) {
      Ints seen;
      for (auto sweep = fleet.sweep(100, [&](std::int64_t slice) { return ++loads, slice; });
           !sweep.done();) {
        for (const Ints& result :
             fleet.gather(sweep.next(), [](std::int64_t slice) { return Ints{slice}; }))
          seen.push_back(result.at(0));
      }
      EXPECT_EQ(seen, to_ints(at::arange(100)));
    });
    EXPECT_EQ(loads, 100);
  }
}

TEST(Fleet, OneWorkerActsForAll) {
  std::atomic<int> calls = 0;
  run_on(3, 1, [&](Fleet& fleet, int) {
    EXPECT_EQ(fleet.once([&] { return std::to_string(++calls); }), "1");
  });
  EXPECT_EQ(calls, 1);
}

void expect_ending(const JobEnding& ending, int status, const std::string& message) {
  EXPECT_THAT(ending.statuses, Each(status));
  EXPECT_THAT(ending.messages, ElementsAre(HasSubstr(message)));
}

TEST(Fleet, AFailureInOneSliceEndsAllWorkersWithOneMessage) {
  const auto load = [](std::int64_t slice) {
    return slice == 4 ? throw InputError("bad slice") : slice;
  };
  expect_ending(run_on(3, 2,
                       [&](Fleet& fleet, int) {
                         fleet.gather(fleet.sweep(6, load).next(),
                                      [](std::int64_t) { return Ints{}; });
                       }),
                2, "bad slice (worker 2 on ");
}

TEST(Fleet, AFailureBetweenTwoPartsEndsAllWorkers) {
  for (const std::size_t failing : {0, 1, 2, 3}) {
    const auto compute = [&](std::int64_t slice, const Fleet::Emit& emit) {
      for (std::size_t part = 0; part <= 3; ++part) {
        if (slice == 3 && part == failing) throw InputError("bad part");
        if (part < 3) emit(part, slice_result(slice));
      }
    };
    const auto program = [&](Fleet& fleet, int) {
      fleet.sum_parts(one_batch(fleet, 6).next(), {0, 0, 0}, compute);
    };
    for (const bool apart : {false, true})
      expect_ending(run_on(3, 2, program, apart), 2, "bad part (worker 1 on ");
  }
}

TEST(Fleet, AFailureOutsideAnyVerbDoesNotHangTheOthers) {
  expect_ending(run_on(3, 1,
                       [](Fleet& fleet, int rank) {
                         if (rank == 1) throw std::bad_alloc();
                         fleet.sum(one_batch(fleet, 3).next(), slice_result);
                       }),
                1, fmt::format("out of memory; {} (worker 1 on here)", kMemoryAdvice));
}

TEST(Fleet, ASkippedVerbIsAnErrorAndNoHang) {
  expect_ending(run_on(3, 1,
                       [](Fleet& fleet, int rank) {
                         if (rank != 2) fleet.once([] {});
                       }),
                1, "worker 2 on here is out of step");
}

TEST(Fleet, AnotherStepOrSizeIsAnErrorAndNoHang) {
  expect_ending(run_on(3, 1,
                       [](Fleet& fleet, int rank) {
                         fleet.sum(one_batch(fleet, rank == 0 ? 4 : 3).next(), slice_result);
                       }),
                1, "worker 0 on here is out of step: it has reached sum of batch 1 with 4 slices");
  expect_ending(run_on(3, 1,
                       [](Fleet& fleet, int rank) {
                         fleet.sum(one_batch(fleet, 3).next(),
                                   [&](std::int64_t) { return at::zeros(rank == 1 ? 5 : 4); });
                       }),
                1, "worker 1 on here has 5 values to add in batch 1");
}

TEST(Fleet, NamesTheFactAndTheWorkerThatDiffer) {
  expect_ending(
      run_on(4, 1,
             [](Fleet& fleet, int rank) {
               fleet.require_same("the fruit", [&] {
                 Facts facts;
                 facts.add("its size", "1");
                 facts.add("its colour", rank == 0 ? "red" : "green");
                 return facts;
               });
             }),
      2, "the fruit must be the same on all workers, but its colour is red for worker 0 on here");
}

TEST(Fleet, ReplicasMayDifferOnlyBetweenKindsOfMachine) {
  const auto on_kinds = [](const std::string& odd_kind) {
    return run_on(3, 1, [&](Fleet& fleet, int rank) {
      fleet.compare_machines(rank == 2 ? odd_kind : "usual");
      std::string replica = "equal";
      EXPECT_FALSE(fleet.unify("weights", replica));
      replica = rank == 2 ? "drifted" : "right";
      EXPECT_TRUE(fleet.unify("weights", replica));
      EXPECT_EQ(replica, "right");
    });
  };
  expect_ending(on_kinds("usual"), 1,
                "worker 2 on here and worker 0 on here no longer hold the same weights");
  EXPECT_THAT(on_kinds("other").statuses, Each(0));
}

TEST(Fleet, RefusesWhatWouldDependOnTheWorkers) {
  expect_ending(run_on(2, 1, [](Fleet& fleet, int) { fleet.once([&] { fleet.once([] {}); }); }), 1,
                "inside another");
  expect_ending(run_on(2, 1,
                       [](Fleet& fleet, int) {
                         fleet.sum(fleet.sweep(4, [](std::int64_t slice) { return slice; }).next(),
                                   slice_result);
                       }),
                1, "float sum over a sweep");
}

}  // namespace
}  // namespace bitflock
