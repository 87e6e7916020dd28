add_executable(limits limits.c)
target_link_libraries(limits isal deflate Threads::Threads)

set(programs ${PROJECT_SOURCE_DIR}/tests/programs)
add_library(bench_support STATIC ${programs}/support/check.c ${programs}/support/peer.c ${programs}/support/verbs.c)
target_include_directories(bench_support PUBLIC ${programs})
target_link_libraries(bench_support PUBLIC ibverbs)

add_executable(crowd crowd.c)
add_executable(stream ${programs}/stream.c)
foreach(program crowd stream)
    target_link_libraries(${program} bench_support)
endforeach()
