#include "bitflock/fleet/heartbeat.h"

#include <condition_variable>

#include "bitflock/fleet/processes.h"
#include "bitflock/fleet/ticks.h"
#include "bitflock/fleet/watch.h"

namespace bitflock {

Heartbeat::Heartbeat(int rank, int size) : rank_(rank), peers_(size) {
  peers_[rank].has_left = true;
  mpi_.comm_dup(mpi_.world, &line_);
}

void Heartbeat::start() {
  thread_ = std::jthread([this](const std::stop_token& stop) { keep_beating(stop); });
}

void Heartbeat::keep_beating(const std::stop_token& stop) {
  name_this_thread("heartbeat");
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any pause;
  Ticks ticks;
  for (double since_beat = 0; !stop.stop_requested(); since_beat += ticks.next()) {
    if (since_beat >= Watch::get().beat_interval()) {
      send(Watch::get().own_beat());
      since_beat = 0;
    }
    receive();
    pause.wait_for(lock, stop, Ticks::kLength, [] { return false; });
  }
}

void Heartbeat::send(const Beat& beat) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    int free = 0;
    mpi_.test(&peer.sending, &free, nullptr);
    if (rank == rank_ || free == 0) continue;  // beats must not pile up for a frozen peer
    peer.sent = beat;
    mpi_.isend(&peer.sent, sizeof(Beat), mpi_.byte, rank, 0, line_, &peer.sending);
  }
}

void Heartbeat::receive() {
  // A probe that finds nothing may itself bring a message in.
  for (int misses = 0; misses < 2;) {
    int found = 0;
    Mpi::Status status{};
    mpi_.iprobe(Mpi::kAnySource, 0, line_, &found, &status);
    misses = found == 0 ? misses + 1 : 0;
    if (found == 0) continue;
    Beat beat;
    mpi_.recv(&beat, sizeof(Beat), mpi_.byte, status.source, 0, line_, nullptr);
    peers_[status.source].has_left |= beat.state == Beat::State::leaving;
    Watch::get().hear(status.source, beat);
  }
}

void Heartbeat::say_goodbye() {
  const auto finish_sending = [this] {
    for (Peer& peer : peers_) mpi_.wait(&peer.sending, nullptr);
  };
  thread_ = {};
  finish_sending();
  send({.state = Beat::State::leaving});
  finish_sending();
  for (receive(); !std::ranges::all_of(peers_, &Peer::has_left); receive())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  mpi_.comm_free(&line_);
}

}  // namespace bitflock
