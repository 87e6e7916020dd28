#define NCURSES_WIDECHAR 1
#include <curses.h>
#include <locale.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>
#include <wchar.h>

#include "cli/command.h"
#include "cli/monitor/rows.h"
#include "cli/trace/text.h"
#include "os/clock.h"

enum { FIXED_LINES = 3, ESCAPE = 27 };
enum { PAIR_PROCESS = 1, PAIR_FAILED, PAIR_RESENT };
enum order { BY_RATE, BY_RESENDS, BY_NUMBER, ORDERS };

#define FIRST_INTERVAL MILLISECONDS(250)

extern const struct command top_command;

/* A line of the list: a process's own, or with `qp` one of its QPs, or else its totals. */
struct line {
    const struct surveyed_process *process;
    const struct surveyed_qp *qp;
    bool is_totals;
};

struct view {
    struct survey survey;
    struct line *lines;
    long count, first, qp_count;
    enum order order;
    bool folded;
};

static double weight_of(const struct surveyed_qp *qp, enum order order)
{
    if (order == BY_RATE)
        return qp->rates.sent + qp->rates.received;
    return order == BY_RESENDS ? (double)qp->report.counters[COUNTER_RESENT_PACKETS] : 0;
}

static int compare_lines(const void *a, const void *b, void *order)
{
    const struct surveyed_qp *left = ((const struct line *)a)->qp, *right = ((const struct line *)b)->qp;
    double difference = weight_of(right, *(enum order *)order) - weight_of(left, *(enum order *)order);
    return difference != 0 ? (difference > 0) - (difference < 0) : (int)left->report.number - (int)right->report.number;
}

static void arrange(struct view *view)
{
    const struct survey *survey = &view->survey;

    view->qp_count = view->count = 0;
    for (size_t i = 0; i < survey->count; i++)
        view->qp_count += (long)survey->processes[i].qp_count;
    free(view->lines);
    view->lines = calloc((size_t)view->qp_count + 2 * survey->count + 1, sizeof *view->lines);
    for (size_t i = 0; view->lines && i < survey->count; i++) {
        const struct surveyed_process *process = &survey->processes[i];
        size_t shown = view->folded ? 0 : process->qp_count;
        view->lines[view->count++] = (struct line){process, NULL, false};
        if (process->status == PROCESS_ANSWERED && shown != 1)
            view->lines[view->count++] = (struct line){process, NULL, true};
        for (size_t j = 0; j < shown; j++)
            view->lines[view->count++] = (struct line){process, &process->qps[j], false};
        qsort_r(view->lines + view->count - shown, shown, sizeof *view->lines, compare_lines, &view->order);
    }
}

/* Cuts the text at the screen's edge, where curses would wrap it. */
static void put_line(int y, attr_t look, const char *text)
{
    wchar_t characters[ROW_SIZE];
    size_t count = mbstowcs(characters, text, ROW_SIZE);

    if (y < 0 || y >= LINES || count == (size_t)-1)
        return;
    attrset(look);
    mvhline(y, 0, ' ' | look, COLS);
    size_t fitting = 0;
    for (int width = 0; fitting < count && (width += wcwidth(characters[fitting])) <= COLS;)
        fitting++;
    mvaddnwstr(y, 0, characters, (int)fitting);
}

static void draw_line(int y, const struct line *line)
{
    bool wide = COLS >= WIDE_ROW;

    if (line->qp) {
        const char *state = qp_report_state(&line->qp->report);
        short pair = 0;
        if (strcmp(state, "ERR") == 0 || strcmp(state, "SQE") == 0)
            pair = PAIR_FAILED;
        else if (line->qp->report.counters[COUNTER_RESENT_PACKETS])
            pair = PAIR_RESENT;
        put_line(y, COLOR_PAIR(pair), row_of_qp(line->qp, wide).text);
    } else if (line->is_totals) {
        put_line(y, A_BOLD, row_of_totals(line->process, wide).text);
    } else {
        put_line(y, A_BOLD | COLOR_PAIR(PAIR_PROCESS), row_of_process(line->process).text);
    }
}

static void draw(struct view *view)
{
    static const char *const order_names[ORDERS] = {"rate", "resends", "number"};
    long room = MAX(LINES - FIXED_LINES, 1);
    struct rates total = {0};
    struct row row;

    view->first = MAX(MIN(view->first, view->count - room), 0);
    long end = MIN(view->first + room, view->count);
    for (size_t i = 0; i < view->survey.count; i++) {
        total.sent += view->survey.processes[i].rates.sent;
        total.received += view->survey.processes[i].rates.received;
    }
    erase();
    snprintf(row.text, sizeof row.text, "uroce top   %zu process%s, %s   sending %s/s, receiving %s/s",
             view->survey.count, view->survey.count == 1 ? "" : "es", text_count((uint64_t)view->qp_count, "QP").text,
             text_bytes(floor(total.sent)).text, text_bytes(floor(total.received)).text);
    put_line(0, A_BOLD, row.text);
    put_line(1, A_REVERSE, row_of_headings(COLS >= WIDE_ROW).text);
    for (long i = view->first; i < end; i++)
        draw_line((int)(i - view->first) + 2, &view->lines[i]);
    put_line((int)(end - view->first) + 2, A_NORMAL, row_of_unlisted(&view->survey).text);
    snprintf(row.text, sizeof row.text, " q quit   s sort (by %s)   f %s QPs   arrows scroll (%ld-%ld of %ld)",
             order_names[view->order], view->folded ? "show" : "fold", MIN(view->first + 1, end), end, view->count);
    put_line(LINES - 1, A_REVERSE, row.text);
    refresh();
}

/* False to quit. */
static bool take_key(struct view *view, int key)
{
    long page = MAX(LINES - FIXED_LINES, 1);

    if (key == KEY_DOWN || key == KEY_UP || key == 'j' || key == 'k')
        view->first += key == KEY_DOWN || key == 'j' ? 1 : -1;
    else if (key == KEY_NPAGE || key == KEY_PPAGE || key == ' ')
        view->first += key == KEY_PPAGE ? -page : page;
    else if (key == KEY_HOME || key == KEY_END)
        view->first = key == KEY_HOME ? 0 : view->count;
    view->order = (view->order + (key == 's')) % ORDERS;
    view->folded ^= key == 'f';
    if (key == 's' || key == 'f')
        arrange(view);
    return key != 'q' && key != 'Q' && key != ESCAPE;
}

static bool terminal_is_gone(void)
{
    return poll(&(struct pollfd){.fd = STDIN_FILENO}, 1, 0) > 0;
}

/* False to quit. */
static bool interact_until(struct view *view, uint64_t deadline)
{
    for (;;) {
        draw(view);
        uint64_t now = clock_now();
        timeout(now < deadline ? (int)DIV_ROUND_UP(deadline - now, MILLISECONDS(1)) : 0);
        int key = getch();
        if (key == ERR)
            return !terminal_is_gone();
        if (!take_key(view, key))
            return false;
    }
}

static bool open_screen(void)
{
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        return complain("top needs a terminal; 'uroce stat' prints the same once");
    if (!newterm(NULL, stdout, stdin))
        return complain("cannot use this kind of terminal; set TERM, for example to xterm");
    cbreak();
    noecho();
    keypad(stdscr, true);
    set_escdelay(100);
    curs_set(0);
    start_color();
    use_default_colors();
    init_pair(PAIR_PROCESS, COLOR_CYAN, -1);
    init_pair(PAIR_FAILED, COLOR_RED, -1);
    init_pair(PAIR_RESENT, COLOR_YELLOW, -1);
    return true;
}

static int top(int argc, char **argv)
{
    struct view view = {0};

    command_next_option(&top_command, argc, argv);
    struct survey_scope scope = survey_parse_scope(&top_command, argc, argv);
    setlocale(LC_CTYPE, "");
    bool working = survey_take(&view.survey, scope, &(struct survey){0}) &&
                   (!scope.pid || survey_has_process(&view.survey, scope.pid)) && open_screen();
    for (uint64_t interval = FIRST_INTERVAL; working; interval = MILLISECONDS(1000)) {
        arrange(&view);
        if (!interact_until(&view, clock_now() + interval))
            break;
        struct survey earlier = view.survey;
        working = survey_take(&view.survey, scope, &earlier);
        survey_free(&earlier);
    }
    if (stdscr)
        endwin();
    survey_free(&view.survey);
    free(view.lines);
    return working ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command top_command = {
    .name = "top",
    .arguments = "[OPTIONS] [PID]",
    .summary = "Watch processes, QPs, rates and resends live",
    .help =
        "\nKeys: q quits, s changes the order, f folds the QPs away, and the arrows and page keys scroll.\n"
        "It shows your processes on every fabric of this network namespace, unless --port or UROCE_PORT names one.\n"
        "In a lab it shows those of every host.\n",
    .settings = "port group",
    .main = top,
};
