"""The cases of robustness/handlers.c under a tool that delivers signals itself."""


def test_a_deferred_signal_under_valgrind(host):
    host.run("valgrind -q --tool=none --fair-sched=yes robustness a_handler_may_jump_out_of_a_poll", timeout=120)
