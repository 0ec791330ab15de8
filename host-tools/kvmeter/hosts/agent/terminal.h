/* SPDX-License-Identifier: GPL-2.0-or-later */
#ifndef TERMINAL_H
#define TERMINAL_H

/* Returns the program's exit status, as a shell gives it. */
int run_on_terminal(int rows, int columns, char **argv);

#endif
