add_library(sim_common STATIC common/owner.c common/seed.c)
target_link_libraries(sim_common PUBLIC engine)

add_executable(sim background.c channel.c engine_checks.c link.c main.c model.c node.c process.c program.c workload.c
                   world.c)
target_link_libraries(sim sim_common)
add_test(NAME sim COMMAND sim --reach 1 300)
# Rare: on a short path that loses much, the probe delay must not grow from silence to silence.
foreach(seed 5353 5827)
    add_test(NAME sim_${seed} COMMAND sim ${seed} 1)
endforeach()
add_test(NAME sim_each_drop COMMAND sim --each-drop 1 20)
add_test(NAME sim_mutants_apply COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/mutants --check)

add_executable(sim_paths paths/connection.c paths/main.c paths/network.c paths/plan.c paths/world.c)
target_link_libraries(sim_paths sim_common)
add_test(NAME sim_paths COMMAND sim_paths 1 300)
# Too rare for the first seeds: a peer starved at a full link (two), back-off under loss, and a queue behind RNR NAKs.
foreach(seed 25491 25846 16497 22379)
    add_test(NAME sim_paths_${seed} COMMAND sim_paths ${seed} 1)
endforeach()
# A queue fills before any answer has shown it.
foreach(seed 16532 40383 42446 46309 50329 50981 117771 120650)
    add_test(NAME sim_paths_${seed} COMMAND sim_paths ${seed} 1)
endforeach()
# A TID WRITE's turns are slow, and a full queue drops its probes.
add_test(NAME sim_paths_65006 COMMAND sim_paths 65006 1)
# A queue is built by the probes of a lossy READ, and by a window that grows on RNR NAKs; one is wrongly
# inferred from the NAK of a probe.
foreach(seed 69581 78285 87408 18433)
    add_test(NAME sim_paths_${seed} COMMAND sim_paths ${seed} 1)
endforeach()
