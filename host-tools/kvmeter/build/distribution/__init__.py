# SPDX-License-Identifier: GPL-2.0-or-later
"""Packages for a real host: the patched KVM for its own kernel, and the patched QEMU."""
