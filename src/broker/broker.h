/* The process that shares one UDP port, and QP 1, between the programs of a network namespace. */
#pragma once

/*
 * Serves the fabric of UROCE_PORT until it has been without clients for a while, and returns the exit status. If
 * standard input is a listening socket, that is the broker's, and the process drops all else that it inherited.
 */
int broker_main(void);
