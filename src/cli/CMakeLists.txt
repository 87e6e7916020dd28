add_subdirectory(trace)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/cli/trace/[^/]*$")
add_executable(uroce ${sources})
# The demo and the doctor's checks are ordinary verbs programs.
target_link_libraries(uroce PRIVATE trace broker diag ibverbs rdmacm mnl ncursesw tinfo m)
set_target_properties(uroce PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
