/* walk FUNCTION FLAGS PATH: prints what one of libc's ways of listing files finds. Each letter of FLAGS is a flag. */
#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/check.h"

static const char *letters;

static int flag(char letter, int value)
{
    return strchr(letters, letter) ? value : 0;
}

static int print_for_ftw(const char *path, const struct stat *status, int kind)
{
    printf("%s %d\n", path, kind);
    return 0;
}

static int print_for_nftw(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    const char *name = path + place->base;
    printf("%s %d %s %d", path, kind, name, place->level);
    if (flag('c', 1))
        printf(" in %s", MUST(getcwd((char[4096]){0}, 4096)));
    printf("\n");
    if (flag('s', 1) && strcmp(name, "skipped") == 0)
        return FTW_SKIP_SUBTREE;
    if (flag('s', 1) && place->level == 2)
        return FTW_SKIP_SIBLINGS;
    return flag('q', 7) * (place->level == 2);
}

static int by_name(const FTSENT **first, const FTSENT **second)
{
    return strcmp((*first)->fts_name, (*second)->fts_name);
}

static void walk_with_fts(char *path)
{
    int options = flag('p', FTS_PHYSICAL) | flag('l', FTS_LOGICAL) | flag('h', FTS_COMFOLLOW) | flag('.', FTS_SEEDOT) |
                  flag('m', FTS_XDEV);
    FTS *fts = MUST(fts_open((char *[]){path, "missing", NULL}, options, flag('o', 1) ? by_name : NULL));
    bool repeated = false;

    for (FTSENT *entry; (entry = fts_read(fts));) {
        printf("%s %d %s %d %d\n", entry->fts_path, entry->fts_info, entry->fts_name, entry->fts_level,
               entry->fts_errno);
        if (entry->fts_info == FTS_F)
            CHECK_OK(access(entry->fts_accpath, F_OK));
        for (FTSENT *child = flag('c', 1) ? fts_children(fts, 0) : NULL; child; child = child->fts_link)
            printf("  child %s\n", child->fts_name);
        if (flag('s', 1) && strcmp(entry->fts_name, "skipped") == 0)
            CHECK_OK(fts_set(fts, entry, FTS_SKIP));
        if (flag('f', 1) && entry->fts_info == FTS_SL)
            CHECK_OK(fts_set(fts, entry, FTS_FOLLOW));
        if (flag('a', 1) && entry->fts_info == FTS_DP && !repeated) {
            CHECK_OK(fts_set(fts, entry, FTS_AGAIN));
            repeated = true;
        }
        if (flag('q', 1) && entry->fts_level == 2)
            break;
    }
    CHECK_OK(fts_close(fts));
}

static void print_entries(struct dirent **entries, int count)
{
    CHECK(count >= 0);
    for (int i = 0; i < count; i++) {
        puts(entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
}

/* Reads each entry twice, going back for it. */
static void walk_with_seekdir(const char *path)
{
    DIR *directory = MUST(opendir(path));
    for (long position = telldir(directory); readdir(directory); position = telldir(directory)) {
        seekdir(directory, position);
        puts(MUST(readdir(directory))->d_name);
    }
    CHECK_OK(closedir(directory));
}

int main(int argc, char **argv)
{
    CHECK_EQUAL(argc, 4);
    const char *function = argv[1];
    char *path = argv[3];
    struct dirent **entries = NULL;
    letters = argv[2];

    if (strcmp(function, "ftw") == 0) {
        printf("returns %d\n", ftw(path, print_for_ftw, 4));
    } else if (strcmp(function, "nftw") == 0) {
        int flags = flag('p', FTW_PHYS) | flag('d', FTW_DEPTH) | flag('c', FTW_CHDIR) | flag('m', FTW_MOUNT) |
                    flag('s', FTW_ACTIONRETVAL);
        printf("returns %d\n", nftw(path, print_for_nftw, 16, flags));
    } else if (strcmp(function, "fts") == 0) {
        walk_with_fts(path);
    } else if (strcmp(function, "scandir") == 0) {
        int count = scandir(path, &entries, NULL, alphasort);
        print_entries(entries, count);
    } else if (strcmp(function, "scandirat") == 0) {
        int count = scandirat(open(path, O_RDONLY | O_CLOEXEC), ".", &entries, NULL, alphasort);
        print_entries(entries, count);
    } else if (strcmp(function, "seekdir") == 0) {
        walk_with_seekdir(path);
    } else {
        glob_t found;
        CHECK_OK(glob(path, 0, NULL, &found));
        for (size_t i = 0; i < found.gl_pathc; i++)
            puts(found.gl_pathv[i]);
        globfree(&found);
    }
    return 0;
}
