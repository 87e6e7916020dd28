# Programs built on other people's libraries. They join those of tests/programs on the test hosts' PATH.
enable_language(CXX)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/programs/bin)

foreach(name mpi_check mpi_cache)
    add_executable(${name} ${name}.c)
    target_include_directories(${name} SYSTEM PRIVATE /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openmpi/include)
    target_link_libraries(${name} mpi)
endforeach()

add_executable(gloo_check gloo_check.cc)
target_link_libraries(gloo_check gloo)

add_executable(fabric_port fabric_port.c)
target_link_libraries(fabric_port -lfabric) # "fabric" alone is one of our layers
