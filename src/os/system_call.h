/*
 * In the preloaded library the symbol `syscall` is our own hook, which is for the program's calls: it spares our
 * descriptors and follows changes to memory. A file that includes this goes straight to libc instead.
 */
#pragma once

#include <unistd.h>

/* The symbol `syscall` at first. The library's constructor sets it once, to what lies behind the hook. */
extern long (*system_call)(long number, ...);

#define syscall(...) system_call(__VA_ARGS__)
