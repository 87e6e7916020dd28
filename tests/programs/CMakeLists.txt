# Each NAME.c is a program that knows nothing of uroce: it links to the stock libraries, and also runs on rxe.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(program_support STATIC ${support_sources})
target_link_libraries(program_support PUBLIC ibverbs rdmacm Threads::Threads ${CMAKE_DL_LIBS})

# A program may keep more of its sources in the folder NAME.
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    file(GLOB parts CONFIGURE_DEPENDS ${name}/*.c)
    add_executable(program_${name} ${source} ${parts})
    set_target_properties(program_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY bin)
    target_link_libraries(program_${name} program_support)
endforeach()

# The same way of running cases, for what only a device in software can get wrong.
file(GLOB robustness_sources CONFIGURE_DEPENDS robustness/*.c)
add_executable(program_robustness conformance.c conformance/case.c ${robustness_sources})
set_target_properties(program_robustness PROPERTIES OUTPUT_NAME robustness RUNTIME_OUTPUT_DIRECTORY bin)
target_link_libraries(program_robustness program_support seccomp m)
target_link_libraries(program_refuse seccomp)
target_link_libraries(program_sandboxed seccomp)
target_link_libraries(program_stopped_peer seccomp)

# And for faults in calls and devices.
file(GLOB injected_sources CONFIGURE_DEPENDS injected/*.c)
add_executable(program_injected conformance.c conformance/case.c connections/common.c ${injected_sources})
set_target_properties(program_injected PROPERTIES OUTPUT_NAME injected RUNTIME_OUTPUT_DIRECTORY bin)
target_link_libraries(program_injected program_support)

# Built against newer headers than Debian's; see scripts/fetch-newer-rdma-core.
file(GLOB newer_headers CONFIGURE_DEPENDS LIST_DIRECTORIES true ${PROJECT_BINARY_DIR}/newer-rdma-core/include)
if(newer_headers)
    add_executable(program_flush newer/flush.c)
    set_target_properties(program_flush PROPERTIES OUTPUT_NAME flush RUNTIME_OUTPUT_DIRECTORY bin)
    target_include_directories(program_flush SYSTEM PRIVATE ${newer_headers})
    target_link_libraries(program_flush program_support)

    add_executable(program_buffers newer/buffers.c support/check.c)
    set_target_properties(program_buffers PROPERTIES OUTPUT_NAME buffers RUNTIME_OUTPUT_DIRECTORY bin SKIP_BUILD_RPATH ON)
    target_include_directories(program_buffers SYSTEM PRIVATE ${newer_headers})
    target_link_libraries(program_buffers ${PROJECT_BINARY_DIR}/newer-rdma-core/lib/libibverbs.so)
endif()
