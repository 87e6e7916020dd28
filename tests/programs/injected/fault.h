/* These cases change their own faults with the uroce command, so unlike the other programs they run only on uroce. */
#pragma once

/* Runs `uroce fault` on this process, which must succeed. */
__attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

/* Makes the next call of this verb fail with INJECTED_ERRNO, and prints its name for the test to tick off. */
void fail_next(const char *verb);

#define INJECTED_ERRNO EXDEV

/* The call must first return `failure` and set errno. Evaluates to its second try, for which nothing has changed. */
#define AFTER_FAILING(verb, call, failure)                                                                             \
    (fail_next(verb), errno = 0, CHECK((call) == (failure)), CHECK_EQUAL(errno, INJECTED_ERRNO), (call))
