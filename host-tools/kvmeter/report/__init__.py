# SPDX-License-Identifier: GPL-2.0-or-later
"""Results as tables and as JSON."""
