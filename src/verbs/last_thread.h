/*
 * A process whose main thread calls pthread_exit ends with its last thread. The background thread would keep it alive,
 * and deaf to signals, so a further thread waits for the program's last one and then calls exit.
 */
#pragma once

/* Call once the background thread has started. Needs the control lock. */
void last_thread_watch(void);
