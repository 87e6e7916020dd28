/*
 * Verbs that refuse their arguments say which one is at fault. A mistake is printed at once. But some things can only
 * be learnt by trying: whether a feature exists (EOPNOTSUPP), and limits that no query reports. Such a refusal is held
 * back, and printed at exit if the program never got past it.
 */
#pragma once

/* Each sets errno and returns `error`. */
int refuse(int error, const char *verb, const char *format, ...) __attribute__((cold, format(printf, 3, 4)));
int refuse_probe(int error, const char *verb, const char *format, ...) __attribute__((cold, format(printf, 3, 4)));
/* For what working programs run into and survive. It is printed only if the program then fails. */
int refuse_harmless(int error, const char *verb, const char *format, ...) __attribute__((cold, format(printf, 3, 4)));

/* The same for a verb that returns a pointer. */
#define REFUSE_NULL(...) (refuse(__VA_ARGS__), NULL)

/* The program has made another object, so the refusal that is held back did not stop it. */
void refusal_forget(void);

void refusal_at_exit(int status);
