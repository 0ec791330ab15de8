# SPDX-License-Identifier: GPL-2.0-or-later
"""One model of a VM's counters, and the sources that fill it."""
