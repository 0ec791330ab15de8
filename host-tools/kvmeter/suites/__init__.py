# SPDX-License-Identifier: GPL-2.0-or-later
"""Suites in the format of kvm-unit-tests: read them, run them, and judge the runs."""
