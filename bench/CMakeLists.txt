add_executable(limits limits.c)
target_link_libraries(limits isal deflate Threads::Threads)

set(programs ${PROJECT_SOURCE_DIR}/tests/programs)
add_library(bench_support STATIC ${programs}/support/check.c ${programs}/support/peer.c ${programs}/support/verbs.c)
target_include_directories(bench_support PUBLIC ${programs})
target_link_libraries(bench_support PUBLIC ibverbs Threads::Threads)

foreach(program all_pairs crowd idle small_messages ud_stream)
    add_executable(${program} ${program}.c)
    target_link_libraries(${program} bench_support)
endforeach()
add_executable(stream ${programs}/stream.c)
target_link_libraries(stream bench_support)

add_executable(rpc rpc/main.c rpc/tcp.c rpc/verbs.c)
target_link_libraries(rpc bench_support)

add_executable(mpi_ranks mpi_ranks.c)
target_include_directories(mpi_ranks SYSTEM PRIVATE /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openmpi/include)
target_link_libraries(mpi_ranks bench_support mpi)
