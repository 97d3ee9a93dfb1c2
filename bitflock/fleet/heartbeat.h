#pragma once

#include <thread>

#include "bitflock/fleet/judge.h"
#include "bitflock/fleet/mpi_library.h"

namespace bitflock {

/// Carries beats between this worker's watch and all others', on a thread of its own, so that a
/// busy worker is not a silent one.
class Heartbeat {
 public:
  /// All workers make theirs at the same point.
  Heartbeat(int rank, int size);

  /// The watch must know the workers by now.
  void start();
  /// Returns when all others have said goodbye too, so no beat is left on its way.
  void say_goodbye();

 private:
  struct Peer {
    Beat sent;
    Mpi::Handle sending = Mpi::get().no_request;
    bool has_left = false;
  };

  void keep_beating(const std::stop_token& stop);
  void send(const Beat& beat);
  void receive();

  const Mpi& mpi_ = Mpi::get();
  int rank_;
  Mpi::Handle line_ = nullptr;
  std::vector<Peer> peers_;
  std::jthread thread_;
};

}  // namespace bitflock
