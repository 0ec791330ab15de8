# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest: its QEMU command line, and its QMP session."""
