#include "diag/check/kind.h"

static const char *const names[FINDING_KINDS] = {
    [FINDING_STALE_MR] = "stale-mr",
    [FINDING_BAD_REGISTRATION] = "bad-registration",
    [FINDING_MEMLOCK] = "memlock",
    [FINDING_EARLY_DEREG] = "early-dereg",
    [FINDING_CHANGED_BUFFER] = "changed-buffer",
    [FINDING_OVERLAPPING_RECEIVES] = "overlapping-receives",
    [FINDING_MISSING_FENCE] = "missing-fence",
    [FINDING_READ_DEPTH] = "read-depth",
    [FINDING_PATH_MTU] = "path-mtu",
    [FINDING_UNSIGNALED] = "unsignaled",
    [FINDING_UNPOLLED_CQ] = "unpolled-cq",
    [FINDING_LEAK] = "leak",
};

const char *finding_kind_name(enum finding_kind kind)
{
    return names[kind];
}

static bool spells(const char *word, size_t length, const char *name)
{
    if (length != strlen(name))
        return false;
    for (size_t i = 0; i < length; i++)
        if (word[i] != name[i] && word[i] != (name[i] == '-' ? '_' : name[i] - 'a' + 'A'))
            return false;
    return true;
}

/* 0 for an unknown word. */
static uint32_t kinds_of(const char *word, size_t length)
{
    if (length == 1 && *word == '*')
        return (1U << FINDING_KINDS) - 1;
    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++)
        if (spells(word, length, names[kind]))
            return 1U << kind;
    return 0;
}

bool finding_kinds_parse(const char *list, uint32_t *kinds, struct text *problem)
{
    static const char separators[] = ", \t\r\n";

    while (*(list += strspn(list, separators))) {
        size_t length = strcspn(list, separators);
        uint32_t found = kinds_of(list, length);
        if (!found) {
            text_add(problem, "'%.*s' is no kind of finding; the kinds are", (int)MIN(length, 100U), list);
            for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++)
                text_add(problem, "%s %s", kind ? "," : "", names[kind]);
            return false;
        }
        *kinds |= found;
        list += length;
    }
    return true;
}
