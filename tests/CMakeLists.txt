include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# CMake puts this before each test's command. It prints the stacks of a test 30 s before ctest's --timeout ends it.
if(NOT CMAKE_CROSSCOMPILING_EMULATOR)
    set(CMAKE_CROSSCOMPILING_EMULATOR /usr/bin/python3 -I ${CMAKE_CURRENT_SOURCE_DIR}/system/harness/stacks.py 270)
endif()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
    get_filename_component(folder ${suite} DIRECTORY)
    add_subdirectory(${folder})
endforeach()
