add_executable(sim link.c main.c model.c workload.c world.c)
target_link_libraries(sim test_host)
add_test(NAME sim COMMAND sim --reach 1 300)
add_test(NAME sim_each_drop COMMAND sim --each-drop 1 20)
