# SPDX-License-Identifier: GPL-2.0-or-later
"""Pure functions over counters and samples."""
