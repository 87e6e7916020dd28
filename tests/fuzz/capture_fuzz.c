/* Any bytes as a capture file, or as several, through the analysis and every report of `uroce trace`. */
#include <stdlib.h>

#include "base/bytes.h"
#include "cli/trace/report.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const struct ports ports = {{ROCE_PORT}, 1};

struct memory {
    const uint8_t *at;
    size_t left;
};

static size_t read_memory(void *context, void *buffer, size_t size)
{
    struct memory *memory = context;

    size = MIN(size, memory->left);
    if (size)
        memcpy(buffer, memory->at, size);
    memory->at += size;
    memory->left -= size;
    return size;
}

/* Nothing that a capture holds may reach a terminal as a control character. */
static ssize_t check_text(void *context, const char *text, size_t size)
{
    for (size_t i = 0; i < size; i++)
        if ((unsigned char)text[i] < ' ' && text[i] != '\n')
            abort();
    return (ssize_t)size;
}

/* Writing takes far longer than reading, so the input's size chooses one report, and mostly a short one. */
static void analyse(struct merge *merge, size_t size)
{
    bool lists_packets = size % 8 == 0, is_json = size % 5 == 0, is_page = size % 31 == 0;
    struct analysis_options options = {.ports = ports, .stall = MILLISECONDS(50), .keeps_samples = true};
    struct report report = {.out = fopencookie(NULL, "w", (cookie_io_functions_t){.write = check_text}),
                            .merge = merge,
                            .is_json = is_json,
                            .lists_packets = lists_packets,
                            .lists_messages = true};
    struct analysis *analysis = report_read(&report, options);

    if (capture_problem(merge->sources->capture))
        analysis_note_problem(analysis, NULL, capture_problem(merge->sources->capture), 0);
    analysis_finish(analysis);
    if (is_page)
        page_write(report.out, &report, analysis);
    else
        report_write(&report, analysis);
    fclose(report.out);
    analysis_free(analysis);
}

/* Separates the files of one input. */
#define SEPARATOR "NEXT FILE"
enum { MOST_FILES = 4 };

static unsigned split(struct memory parts[MOST_FILES], const uint8_t *data, size_t size)
{
    unsigned count = 0;

    for (const uint8_t *end; count < MOST_FILES - 1 && (end = memmem(data, size, SEPARATOR, strlen(SEPARATOR)));) {
        parts[count++] = (struct memory){data, (size_t)(end - data)};
        size -= (size_t)(end - data) + strlen(SEPARATOR);
        data = end + strlen(SEPARATOR);
    }
    parts[count++] = (struct memory){data, size};
    return count;
}

static struct clocks *set_clocks(const struct memory *parts, unsigned count)
{
    struct clocks *clocks = clocks_new(count, &ports);
    struct record record;

    for (unsigned file = 0; file < count; file++) {
        struct memory part = parts[file];
        struct capture *capture = capture_open(read_memory, &part);
        while (capture_next(capture, &record))
            clocks_add(clocks, file, &record);
        capture_close(capture);
    }
    clocks_set(clocks);
    return clocks;
}

static void check_payload(void *context, struct sighting *sighting)
{
    if (sighting->packet.payload && sighting->packet.length > sighting->size)
        abort();
}

/* The reader's buffer may be larger than a record and hide an overrun, so other input is taken as one record. */
static void decode_record(const uint8_t *data, size_t size)
{
    struct envelope envelope;
    struct record record = {.link_type = get_be16(data), .bytes = data + 4, .captured = (uint32_t)size - 4};

    record.size = record.captured + get_be16(data + 2);
    enum carrier carrier = unwrap(&envelope, &record);
    if (carrier == CARRIER_MAC_CONTROL)
        pause_parse(&(struct pause_frame){0}, &envelope);
    else if (carrier != CARRIER_OTHER && carrier != CARRIER_UNKNOWN_LINK)
        decode(&envelope, carrier, check_payload, NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct memory parts[MOST_FILES];
    struct source sources[MOST_FILES] = {0};
    unsigned count = size ? split(parts, data, size) : 0, captures = 0;
    struct clocks *clocks = count > 1 ? set_clocks(parts, count) : NULL;

    for (unsigned file = 0; file < count; file++) {
        sources[file] = (struct source){.name = "fuzz", .capture = capture_open(read_memory, &parts[file])};
        captures += capture_format(sources[file].capture) != NULL;
    }
    if (count && captures == count)
        analyse(&(struct merge){.sources = sources, .count = count, .clocks = clocks}, size);
    else if (size >= 4)
        decode_record(data, size);
    for (unsigned file = 0; file < count; file++)
        capture_close(sources[file].capture);
    clocks_free(clocks);
    return 0;
}
