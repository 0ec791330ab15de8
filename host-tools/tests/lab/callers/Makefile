# SPDX-License-Identifier: GPL-2.0-or-later
# Without optimisation, every call in the source is a call.
CFLAGS := -O0 -Wall -Wextra -Werror -static

callers:
