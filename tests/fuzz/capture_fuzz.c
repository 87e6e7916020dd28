/* Any bytes as a capture file, through the analysis and every report of `uroce trace`. */
#include <stdlib.h>

#include "base/bytes.h"
#include "cli/trace/report.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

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
static void analyse(struct capture *capture, size_t size)
{
    bool lists_packets = size % 8 == 0, is_json = size % 5 == 0, is_page = size % 31 == 0;
    struct analysis_options options = {
        .ports = {ROCE_PORT}, .port_count = 1, .stall = MILLISECONDS(50), .keeps_samples = true};
    struct report report = {.out = fopencookie(NULL, "w", (cookie_io_functions_t){.write = check_text}),
                            .name = "fuzz",
                            .is_json = is_json,
                            .lists_packets = lists_packets,
                            .lists_messages = true};
    struct analysis *analysis = report_read(&report, capture, options);

    analysis_finish(analysis, capture_problem(capture));
    if (is_page)
        page_write(report.out, &report, analysis);
    else
        report_write(&report, analysis);
    fclose(report.out);
    analysis_free(analysis);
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
    if (carrier != CARRIER_OTHER && carrier != CARRIER_UNKNOWN_LINK)
        decode(&envelope, carrier, check_payload, NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct capture *capture = capture_open(read_memory, &(struct memory){data, size});

    if (capture_format(capture))
        analyse(capture, size);
    else if (size >= 4)
        decode_record(data, size);
    capture_close(capture);
    return 0;
}
