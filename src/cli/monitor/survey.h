/* Finds this user's processes in the network namespace, or on all the hosts of a lab, and asks them how they are. */
#pragma once

#include <sys/types.h>

#include "cli/command.h"
#include "diag/inspection.h"

enum process_status {
    PROCESS_ASKED,
    PROCESS_ANSWERED,
    PROCESS_STOPPED,
    PROCESS_SILENT,
    PROCESS_OTHER_VERSION,
    PROCESS_GONE
};

/* Payload bytes a second, since the survey before. */
struct rates {
    double sent, received;
};

struct surveyed_qp {
    struct qp_report report;
    struct rates rates;
    pid_t peer_pid; /* 0 if the peer is not in the survey */
};

struct surveyed_process {
    pid_t pid;     /* 0 if it is in another PID namespace */
    unsigned host; /* in a lab; otherwise 0 */
    struct listener socket;
    char name[64]; /* with anything unprintable escaped, under the locale */
    int fd;
    enum process_status status;

    /* The rest needs PROCESS_ANSWERED. */
    uint64_t time;
    struct process_report report;
    uint64_t counters[COUNTER_COUNT]; /* of all its devices */
    struct rates rates;
    struct surveyed_qp *qps; /* in order of their numbers */
    size_t qp_count;
};

struct survey {
    struct surveyed_process *processes; /* in order of their hosts and IDs */
    size_t count;
    unsigned other_users;  /* processes of other users */
    pid_t other_users_pid; /* the last of them */
};

/* A 0 takes all. */
struct survey_scope {
    uint16_t port;
    pid_t pid;
};

/* Connects to the processes without asking anything. False after a complaint. */
bool survey_find(struct survey *survey, struct survey_scope scope);

/* Finds and asks them all at once. One that does not answer costs a second at most. `earlier` may be empty. */
bool survey_take(struct survey *survey, struct survey_scope scope, const struct survey *earlier);

void survey_free(struct survey *survey);

/* One exchange with a process that has been found. If it fails, the process's status says why. */
bool survey_ask(struct surveyed_process *process, struct inspection_request *request, struct inspection_reply *reply);

/* "running", "stopped" and so on. */
const char *process_status_name(enum process_status status);

/* A process ID from the command line, or 0 if the text is none. */
pid_t survey_parse_pid(const char *text);

/* The scope that a command's --port and optional PID give. Call it after the options; it exits on a mistake. */
struct survey_scope survey_parse_scope(const struct command *command, int argc, char **argv);

/* For a survey of one process: complains if that was not found. */
bool survey_has_process(const struct survey *survey, pid_t pid);
