cmake_minimum_required(VERSION 3.18)
project(uroce VERSION 0.2.0 LANGUAGES C ASM)

option(UROCE_WERROR "Treat compiler warnings as errors" OFF)
option(UROCE_TESTS "Build the tests" OFF)
option(UROCE_BENCH "Build the benchmark's own programs" OFF)
option(UROCE_FUZZ "Build the fuzzers with libFuzzer, which needs clang" OFF)
set(UROCE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE UROCE_VERSION="${PROJECT_VERSION}")
# The library is preloaded, so its thread-local data can use the model that needs no call.
add_compile_options(-Wall -Wextra -Wshadow -Wno-unused-parameter -ftls-model=initial-exec
                    $<$<COMPILE_LANGUAGE:C>:-Wmissing-prototypes>)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_compile_options(-mprfchw) # older processors take it for a no-op
endif()
include_directories(src)
# Assertions are for the test builds.
if(NOT UROCE_TESTS)
    add_compile_definitions(NDEBUG)
endif()
if(UROCE_WERROR)
    add_compile_options(-Werror)
endif()
if(UROCE_FUZZ)
    add_compile_options(-fsanitize=fuzzer-no-link)
endif()
if(UROCE_SANITIZE)
    add_compile_options(-fsanitize=${UROCE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${UROCE_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_library(DEFLATE_LIBRARY libdeflate.a REQUIRED)

# The data path crosses many small files, so the library is optimised as a whole. The objects also keep ordinary code,
# which everything else links.
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_BUILD_TYPE MATCHES Rel AND NOT UROCE_SANITIZE)
    # Packing neighbouring fields into vectors takes more instructions than storing them one by one.
    set(whole_program -O3 -fno-tree-slp-vectorize -flto=auto -ffat-lto-objects)
    string(APPEND CMAKE_EXE_LINKER_FLAGS " -fno-lto")
endif()

# One static library a layer, linked only to the layers that it may use.
function(add_layer name)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.c)
    if(sources)
        add_library(${name} STATIC ${sources})
        target_compile_options(${name} PRIVATE ${whole_program})
        target_link_libraries(${name} PUBLIC ${ARGN})
    else()
        add_library(${name} INTERFACE)
        target_link_libraries(${name} INTERFACE ${ARGN})
    endif()
endfunction()

add_layer(base)
add_layer(wire base ${DEFLATE_LIBRARY})
add_layer(transport wire)
add_layer(cm wire)
add_layer(os wire Threads::Threads ${CMAKE_DL_LIBS})
add_layer(fabric os cm)
add_layer(link transport fabric)
add_layer(engine link)
add_layer(diag engine)
add_layer(verbs diag)
add_layer(ucma verbs)
add_layer(broker cm link)

# Some distributions ship GCC's libbacktrace. With it, --check gives a call site's file and line, not only its offset.
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libbacktrace.a OUTPUT_VARIABLE backtrace_library
                OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(gcc_folder "${backtrace_library}" DIRECTORY)
if(EXISTS "${gcc_folder}/include/backtrace.h")
    target_compile_definitions(diag PRIVATE BACKTRACE_HEADER="${gcc_folder}/include/backtrace.h")
    target_link_libraries(diag PRIVATE ${backtrace_library})
endif()

enable_testing()
add_subdirectory(src/preload)
add_subdirectory(src/cli)
add_subdirectory(packaging)
if(UROCE_TESTS)
    add_subdirectory(tests)
endif()
if(UROCE_BENCH)
    add_subdirectory(bench)
endif()
