#pragma once

/*
 * The code at `caller` has looked at a uverbs device file, as libibverbs does for each device that it finds. Warns if
 * that code is a copy of libibverbs linked into something else, whose verbs we cannot stand in for.
 */
void static_verbs_check(const void *caller);
