file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.S)
add_library(preload SHARED ${sources})
target_link_libraries(preload PRIVATE ucma)
# Fortified headers define some of the functions that we interpose.
target_compile_options(preload PRIVATE -U_FORTIFY_SOURCE)
# A sanitizer calls free and mmap while it starts, when instrumented code cannot run yet.
set_source_files_properties(allocator.c hook.c memory.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

# nodelete: the background thread and the fork handlers outlive a dlclose.
set(versions ${CMAKE_CURRENT_SOURCE_DIR}/versions.map)
target_link_options(preload PRIVATE LINKER:--version-script=${versions},--exclude-libs,ALL,-z,nodelete)
target_link_options(preload PRIVATE ${whole_program})
if(NOT UROCE_SANITIZE)
    target_link_options(preload PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(preload PROPERTIES OUTPUT_NAME uroce LINK_DEPENDS ${versions}
                                         LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/uroce)
configure_file(tsan.supp ${PROJECT_BINARY_DIR}/lib/uroce/tsan.supp COPYONLY)
