add_library(test_host STATIC host.c)
target_link_libraries(test_host PUBLIC transport)

add_library(script STATIC script.c)
target_link_libraries(script PUBLIC test_host cmocka)
add_library(engine_fixture STATIC engine_fixture.c)
target_link_libraries(engine_fixture PUBLIC engine cmocka)
add_custom_target(unit_tests)

# Each NAME_test.c is one cmocka program.
file(GLOB sources CONFIGURE_DEPENDS *_test.c)
foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} script engine_fixture cm cmocka pcap)
    target_compile_definitions(${name} PRIVATE CAPTURES="${PROJECT_SOURCE_DIR}/tests/captures")
    add_dependencies(unit_tests ${name})
    add_test(NAME ${name} COMMAND ${name})
endforeach()
