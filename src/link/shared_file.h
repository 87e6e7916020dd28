/* Memory that is passed to another process as a file. The file's size is sealed, so that neither can be made to fault.
 */
#pragma once

#include <stddef.h>

/* An adopted descriptor of zeroed memory, or -1. */
int shared_file_new(const char *name, size_t size);

/* NULL unless the file has this size and cannot shrink. A forked child does not get the mapping. `fd` may be -1. */
void *shared_file_map(int fd, size_t size);

/* Maps more of the file behind a mapping, which may move. NULL, with nothing changed, if there is no room. */
void *shared_file_grow(void *memory, size_t size, size_t new_size);

/* Does nothing to NULL. */
void shared_file_unmap(void *memory, size_t size);

/* Gives back the whole pages of a range, which then read as zeros in both processes. */
void shared_file_discard(void *memory, size_t size);
