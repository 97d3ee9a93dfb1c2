#include "bitflock/fleet/mpi_library.h"

#include <gtest/gtest.h>

#include <bit>

#define OMPI_SKIP_MPICXX
#include <mpi.h>

namespace bitflock {
namespace {

// Open MPI's handles are pointers to its own structs, and ours are plain pointers.
template <class T>
struct Plain {
  using type = T;
};
template <class T>
using PlainOf = Plain<T>::type;
template <class T>
struct Plain<T*> {
  using type = PlainOf<T>*;
};
template <class Result, class... Arguments>
struct Plain<Result(Arguments...)> {
  using type = Result(PlainOf<Arguments>...);
};
template <class T>
  requires std::same_as<T, ompi_communicator_t> || std::same_as<T, ompi_datatype_t> ||
           std::same_as<T, ompi_request_t>
struct Plain<T> {
  using type = void;
};
template <>
struct Plain<MPI_Status> {
  using type = Mpi::Status;
};

#define EXPECT_DECLARED(ours, theirs) \
  EXPECT_TRUE((std::same_as<decltype(Mpi::ours), PlainOf<decltype(theirs)>*>))

TEST(MpiLibrary, DeclaresTheFunctionsOfTheHeader) {
  EXPECT_DECLARED(init_thread, MPI_Init_thread);
  EXPECT_DECLARED(finalize, MPI_Finalize);
  EXPECT_DECLARED(abort, MPI_Abort);
  EXPECT_DECLARED(comm_rank, MPI_Comm_rank);
  EXPECT_DECLARED(comm_size, MPI_Comm_size);
  EXPECT_DECLARED(comm_dup, MPI_Comm_dup);
  EXPECT_DECLARED(comm_free, MPI_Comm_free);
  EXPECT_DECLARED(ibarrier, MPI_Ibarrier);
  EXPECT_DECLARED(allgather, MPI_Allgather);
  EXPECT_DECLARED(allgatherv, MPI_Allgatherv);
  EXPECT_DECLARED(alltoallv, MPI_Alltoallv);
  EXPECT_DECLARED(isend, MPI_Isend);
  EXPECT_DECLARED(iprobe, MPI_Iprobe);
  EXPECT_DECLARED(recv, MPI_Recv);
  EXPECT_DECLARED(test, MPI_Test);
  EXPECT_DECLARED(wait, MPI_Wait);
}

TEST(MpiLibrary, HasTheConstantsOfTheHeader) {
  EXPECT_EQ(Mpi::kAnySource, MPI_ANY_SOURCE);
  EXPECT_EQ(Mpi::kThreadMultiple, MPI_THREAD_MULTIPLE);
  EXPECT_EQ(Mpi::kLongestVersion, MPI_MAX_LIBRARY_VERSION_STRING);
  EXPECT_EQ(Mpi::kInPlace, std::bit_cast<std::uintptr_t>(MPI_IN_PLACE));
  EXPECT_EQ(MPI_STATUS_IGNORE, nullptr);
  EXPECT_EQ(MPI_SUCCESS, 0);
  EXPECT_EQ(sizeof(Mpi::Status), sizeof(MPI_Status));
  EXPECT_EQ(offsetof(Mpi::Status, source), offsetof(MPI_Status, MPI_SOURCE));
}

}  // namespace
}  // namespace bitflock
