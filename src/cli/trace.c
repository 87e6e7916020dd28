#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/trace/input.h"
#include "cli/trace/report.h"
#include "link/fault/parser.h"
#include "os/settings.h"

extern const struct command trace_command;

struct request {
    char *const *paths;
    unsigned path_count;
    const char *page_path;
    struct report report;
    struct analysis_options options;
};

static double parse_number(const char *option, const char *text, double least, double most)
{
    char *end;
    double value = strtod(text, &end);

    if (end == text || *end || !(value >= least && value <= most))
        command_usage_error(&trace_command, "%s takes a number from %g to %g, not '%s'", option, least, most, text);
    return value;
}

static void add_port(struct analysis_options *options, const char *text)
{
    double port = parse_number("--port", text, 1, UINT16_MAX);

    if (port != (uint16_t)port)
        command_usage_error(&trace_command, "--port takes a whole number, not '%s'", text);
    if (options->ports.count == MAX_PORTS)
        command_usage_error(&trace_command, "too many --port options");
    options->ports.list[options->ports.count++] = (uint16_t)port;
}

/* A time as --fault takes it, or a bare number of milliseconds. */
static int64_t parse_stall(const char *text)
{
    enum { MOST_SECONDS = 86400 };
    struct fault_error error;
    struct parser parser;
    uint64_t time = 0;
    char *end;

    double bare = strtod(text, &end);
    if (!end[strspn(end, BLANKS)]) {
        if (bare > 0 && bare <= MOST_SECONDS * 1000)
            time = (uint64_t)(bare * MILLISECONDS(1));
    } else if (parser_open(&parser, text, &error)) {
        if (!parser_take_time(&parser, &time, MOST_SECONDS) || *parser_skip_blanks(&parser))
            time = 0;
        parser_close(&parser);
    }
    if (time < MICROSECONDS(1))
        command_usage_error(&trace_command, "--stall takes a time from 1us to %ds, such as 500us, 20ms or 2s, not '%s'",
                            MOST_SECONDS, text);
    return (int64_t)time;
}

static bool is_standard_input(const char *path)
{
    return strcmp(path, "-") == 0;
}

static void take_paths(struct request *request, int count, char *const *paths)
{
    static char *const only_standard_input[] = {"-"};
    unsigned piped = 0;

    if (count > MAX_FILES)
        command_usage_error(&trace_command, "it reads at most %d files; mergecap can join those of one host",
                            MAX_FILES);
    request->paths = count ? paths : only_standard_input;
    request->path_count = count ? (unsigned)count : 1;
    for (unsigned i = 0; i < request->path_count; i++)
        piped += is_standard_input(request->paths[i]);
    if (piped > 1)
        command_usage_error(&trace_command, "standard input can be read only once");
    if (piped && isatty(STDIN_FILENO))
        command_usage_error(&trace_command, "name a capture file, or pipe one in");
}

static struct request parse_arguments(int argc, char **argv)
{
    struct request request = {.report.out = stdout, .options = {.ports = {{ROCE_PORT}, 1}, .stall = MILLISECONDS(50)}};

    for (int option; (option = command_next_option(&trace_command, argc, argv)) != -1;) {
        request.report.lists_packets |= option == 'p';
        request.report.lists_messages |= option == 'm';
        request.report.is_json |= option == 'j';
        if (option == 'H')
            request.page_path = optarg;
        if (option == 'P')
            add_port(&request.options, optarg);
        if (option == 's')
            request.options.stall = parse_stall(optarg);
    }
    if (request.options.ports.count == 1)
        request.options.ports.list[request.options.ports.count++] = settings()->port;
    request.options.keeps_samples = request.page_path;
    take_paths(&request, argc - optind, argv + optind);
    return request;
}

/* The captures, of which `merge.count` have been opened. */
struct files {
    struct input inputs[MAX_FILES];
    char names[MAX_FILES][TEXT_SIZE];
    struct source sources[MAX_FILES];
    struct merge merge;
    struct clocks *clocks;
};

static bool open_capture(struct source *source, struct input *input)
{
    source->capture = capture_open(input_read, input);
    if (!source->capture)
        return complain("out of memory");
    return capture_format(source->capture) ||
           complain("%s: %s", source->name, input->problem ?: capture_problem(source->capture));
}

static bool open_files(struct files *files, const struct request *request)
{
    files->merge.sources = files->sources;
    for (unsigned i = 0; i < request->path_count; i++) {
        const char *path = request->paths[i];
        struct source *source = &files->sources[files->merge.count++];
        struct input *input = &files->inputs[i];
        source->name =
            is_standard_input(path) ? "standard input" : text_escape(files->names[i], TEXT_SIZE, path, strlen(path));
        if (!input_open(input, path) || (request->path_count > 1 && !input_allow_rewind(input)))
            return complain("cannot read %s: %m", source->name);
        if (!open_capture(source, input))
            return false;
        input->shows_progress = isatty(STDERR_FILENO) && !(request->report.lists_packets && isatty(STDOUT_FILENO));
    }
    return true;
}

static void close_inputs(struct files *files)
{
    for (unsigned i = 0; i < files->merge.count; i++)
        input_close(&files->inputs[i]);
}

/* Reads each file once, and starts it again. */
static bool set_clocks(struct files *files, const struct ports *ports)
{
    struct record record;

    files->merge.clocks = files->clocks = clocks_new(files->merge.count, ports);
    for (unsigned i = 0; files->clocks && i < files->merge.count; i++) {
        struct source *source = &files->sources[i];
        while (capture_next(source->capture, &record))
            clocks_add(files->clocks, i, &record);
        if (!input_rewind(&files->inputs[i]))
            return complain("cannot read %s a second time: %m", source->name);
        capture_close(source->capture);
        if (!open_capture(source, &files->inputs[i]))
            return false;
    }
    return (files->clocks && clocks_set(files->clocks)) || complain("out of memory");
}

/* Opened before the captures are read, so that a wrong path does not waste a long run. */
static FILE *open_page(const char *path, const struct files *files)
{
    struct stat status;
    bool exists = stat(path, &status) == 0;

    for (const struct input *input = files->inputs; exists && input < files->inputs + files->merge.count; input++) {
        if (status.st_dev == input->status.st_dev && status.st_ino == input->status.st_ino) {
            complain("--html names the capture itself, which it would overwrite");
            return NULL;
        }
    }
    FILE *page = fopen(path, "we");
    if (!page)
        complain("cannot write %s: %m", path);
    return page;
}

static bool write_page(FILE *page, const struct request *request, const struct analysis *analysis)
{
    page_write(page, &request->report, analysis);
    bool failed = ferror(page);
    return (fclose(page) == 0 && !failed) || complain("cannot write %s: %m", request->page_path);
}

static void note_problems(struct analysis *analysis, const struct files *files)
{
    for (unsigned i = 0; i < files->merge.count; i++) {
        const struct source *source = &files->sources[i];
        const char *problem = files->inputs[i].problem ?: capture_problem(source->capture);
        if (problem)
            analysis_note_problem(analysis, files->merge.count > 1 ? source->name : NULL, problem,
                                  capture_count(source->capture));
    }
}

/* NULL after a complaint. */
static struct analysis *read_files(struct request *request, struct files *files)
{
    if (files->merge.count > 1 && !set_clocks(files, &request->options.ports))
        return NULL;
    request->report.merge = &files->merge;
    struct analysis *analysis = report_read(&request->report, request->options);
    close_inputs(files);
    if (!analysis) {
        complain("out of memory");
        return NULL;
    }
    note_problems(analysis, files);
    analysis_finish(analysis);
    return analysis;
}

static bool analyse(struct request *request, struct files *files)
{
    FILE *page = request->page_path ? open_page(request->page_path, files) : NULL;
    if (request->page_path && !page)
        return false;
    struct analysis *analysis = read_files(request, files);
    if (!analysis) {
        if (page)
            fclose(page);
        return false;
    }

    bool written = !page || write_page(page, request, analysis);
    report_write(&request->report, analysis);
    if (fflush(stdout) != 0 || ferror(stdout))
        written = complain("cannot write to standard output: %m");
    for (size_t i = 0; i < analysis->warning_count; i++) {
        if (files->merge.count > 1)
            complain("warning: %s", analysis->warnings[i]);
        else
            complain("warning: %s: %s", request->report.name, analysis->warnings[i]);
    }
    analysis_free(analysis);
    return written;
}

static int trace(int argc, char **argv)
{
    struct request request = parse_arguments(argc, argv);
    static struct files files;

    /* Comments in pcapng are UTF-8 whatever the user's locale, and so is JSON. */
    setlocale(LC_CTYPE, "C.UTF-8");
    bool succeeded = open_files(&files, &request) && analyse(&request, &files);
    close_inputs(&files);
    for (unsigned i = 0; i < files.merge.count; i++)
        capture_close(files.sources[i].capture);
    clocks_free(files.clocks);
    return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command trace_command = {
    .name = "trace",
    .arguments = "[OPTIONS] FILE...",
    .summary = "Explain a RoCE or InfiniBand capture",
    .help = "  --packets             decode every packet\n"
            "  --messages            list the messages, with how each ended\n"
            "  --json                print JSON instead of text\n"
            "  --html OUT            also write a page with a sequence diagram and a plot of PSNs\n"
            "  --port N              a UDP port that carries RoCEv2, besides 4791; repeatable\n"
            "  --stall TIME          the shortest silence that counts as a stall (50ms)\n\n"
            "FILE is pcap, pcapng or ERF, and may be gzipped. '-' reads standard input.\n"
            "Several files, such as one from each host, are read as one: their clocks are set by the packets\n"
            "that they share, and those count once.\n",
    .options = (const struct option[]){{"packets", no_argument, NULL, 'p'},
                                       {"messages", no_argument, NULL, 'm'},
                                       {"json", no_argument, NULL, 'j'},
                                       {"html", required_argument, NULL, 'H'},
                                       {"port", required_argument, NULL, 'P'},
                                       {"stall", required_argument, NULL, 's'},
                                       {0}},
    .main = trace,
};
