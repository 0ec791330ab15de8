# SPDX-License-Identifier: GPL-2.0-or-later
"""Sources, patch queues, and the cached builds of Linux, KVM, QEMU and the guests."""
