# SPDX-License-Identifier: GPL-2.0-or-later
"""Checks of the patched KVM and QEMU that anyone can run on their own machine."""
