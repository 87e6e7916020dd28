#include "cli/lab/link_faults.h"

#include <ctype.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/command.h"
#include "cli/lab/names.h"
#include "cli/lab/protocol.h"

extern const struct command fault_command;

struct device_name {
    char text[64];
};

static bool matches(const char *word, const char *keyword)
{
    return word && strcasecmp(word, keyword) == 0;
}

bool lab_fault_is_meant(char **words)
{
    const char *first = words[0] ?: "";

    if (matches(first, "partition") || matches(first, "heal") || strncasecmp(first, "host", strlen("host")) == 0)
        return true;
    return lab_view() && (isalpha((unsigned char)*first) || strchr(first, '.'));
}

static void refuse_more(const char *word)
{
    if (word)
        command_usage_error(&fault_command, "unexpected argument '%s'", word);
}

static void carry_out(const struct lab_request *request)
{
    int connection = lab_connect();
    char done;

    lab_ask(connection, request);
    lab_receive(connection, &done, sizeof done, NULL);
}

static void parse_side(const struct lab_state *state, char *list, uint8_t side, struct lab_request *request)
{
    unsigned host = 0;

    for (char *rest, *name = strtok_r(list, ", \t\r\n", &rest); name; name = strtok_r(NULL, ", \t\r\n", &rest)) {
        host = lab_find_host(state, name);
        if (!host)
            exit(EXIT_USAGE);
        if (request->side[host] && request->side[host] != side)
            command_usage_error(&fault_command, "host%u is on both sides of the partition", host);
        request->side[host] = side;
    }
    if (!host)
        command_usage_error(&fault_command, "each side of a partition needs a host");
}

static void partition(const struct lab_state *state, char **lists)
{
    struct lab_request request = {.operation = LAB_PARTITION};

    if (!lists[0] || !lists[1] || lists[2])
        command_usage_error(&fault_command, "a partition takes two lists, as in 'partition host1,host2 host3'");
    parse_side(state, lists[0], 1, &request);
    parse_side(state, lists[1], 2, &request);
    carry_out(&request);
}

/* It is the same on every host. */
static struct device_name device_on(unsigned rail)
{
    char *pattern = format_text("/sys/class/infiniband/*/device/net/rail%u", rail);
    struct device_name name;
    glob_t found;

    snprintf(name.text, sizeof name.text, "rail%u", rail);
    if (glob(pattern, 0, NULL, &found) == 0)
        sscanf(found.gl_pathv[0], "/sys/class/infiniband/%63[^/]", name.text);
    globfree(&found);
    free(pattern);
    return name;
}

/* A bit for each rail that is meant. */
static unsigned parse_device(const struct lab_state *state, const char *word)
{
    if (!word)
        return (1U << state->rails) - 1;
    for (unsigned rail = 0; rail < state->rails; rail++) {
        char interface[16];
        snprintf(interface, sizeof interface, "rail%u", rail);
        if (matches(word, interface) || matches(word, device_on(rail).text))
            return 1U << rail;
    }
    complain("there is no device '%s'; each host has %s to %s", word, device_on(0).text,
             device_on(state->rails - 1).text);
    exit(EXIT_USAGE);
}

static void change_ports(const struct lab_state *state, unsigned host, char **words)
{
    if (matches(words[0], "port"))
        words++;
    if (!matches(words[0], "down") && !matches(words[0], "up"))
        command_usage_error(&fault_command, "expected 'port down' or 'port up' after a host; other faults take a PID");
    refuse_more(words[1] ? words[2] : NULL);
    carry_out(&(struct lab_request){.operation = LAB_PORT,
                                    .host = host,
                                    .rails = parse_device(state, words[1]),
                                    .down = matches(words[0], "down")});
}

static void show_host(const struct lab_state *state, unsigned host)
{
    bool is_cut = false;

    for (unsigned rail = 0; rail < state->rails; rail++)
        printf("host%u %s: port %s\n", host, device_on(rail).text, state->down[host][rail] ? "down" : "up");
    for (unsigned peer = 1; peer <= state->hosts; peer++) {
        if (!state->cut[host][peer])
            continue;
        if (!is_cut)
            printf("host%u is cut off from ", host);
        printf("%shost%u", is_cut ? "," : "", peer);
        is_cut = true;
    }
    if (is_cut)
        putchar('\n');
}

int lab_fault(char **words)
{
    const struct lab_state *state = lab_view_for("a fault of a host or between hosts");

    if (matches(words[0], "partition")) {
        partition(state, words + 1);
    } else if (matches(words[0], "heal")) {
        refuse_more(words[1]);
        carry_out(&(struct lab_request){.operation = LAB_HEAL});
    } else {
        unsigned host = lab_find_host(state, words[0]);
        if (!host)
            return EXIT_USAGE;
        if (words[1])
            change_ports(state, host, words + 1);
        show_host(state, host);
    }
    return EXIT_SUCCESS;
}
