#pragma once

#include <mpi.h>

#include <thread>

#include "bitflock/fleet/judge.h"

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
    MPI_Request sending = MPI_REQUEST_NULL;
    bool has_left = false;
  };

  void keep_beating(const std::stop_token& stop);
  void send(const Beat& beat);
  void receive();

  int rank_;
  MPI_Comm line_ = MPI_COMM_NULL;
  std::vector<Peer> peers_;
  std::jthread thread_;
};

}  // namespace bitflock
