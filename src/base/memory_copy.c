#include "base/memory_copy.h"

#include <string.h>

void *(*memory_copy)(void *to, const void *from, size_t size) = memcpy;
