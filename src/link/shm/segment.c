#include <unistd.h>

#include "link/shared_file.h"
#include "link/shm/shm.h"

#define RING_PLACE_SIZE sizeof(struct shm_ring_place)

struct shm_segment *shm_map(int fd, struct shm_ring_map rings[SHARDS])
{
    struct shm_segment *segment = shared_file_map(fd, sizeof *segment);
    size_t page = (size_t)getpagesize();

    for (unsigned i = 0; segment && i < SHARDS; i++) {
        rings[i] = (struct shm_ring_map){&segment->places[i].ring, i ? page : RING_PLACE_SIZE};
        if (i)
            shared_file_unmap((char *)rings[i].ring + page, RING_PLACE_SIZE - page);
    }
    return segment;
}

bool shm_map_whole_ring(struct shm_ring_map *map)
{
    struct ring *ring =
        map->size == RING_PLACE_SIZE ? map->ring : shared_file_grow(map->ring, map->size, RING_PLACE_SIZE);

    if (ring)
        *map = (struct shm_ring_map){ring, RING_PLACE_SIZE};
    return ring;
}

void shm_unmap(struct shm_segment *segment, const struct shm_ring_map rings[SHARDS])
{
    for (unsigned i = 0; segment && i < SHARDS; i++)
        shared_file_unmap(rings[i].ring, rings[i].size);
    shared_file_unmap(segment, offsetof(struct shm_segment, places));
}
