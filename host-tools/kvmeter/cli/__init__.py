# SPDX-License-Identifier: GPL-2.0-or-later
"""The kvmeter command: one module for each of its commands."""
