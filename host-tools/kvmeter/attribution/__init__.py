# SPDX-License-Identifier: GPL-2.0-or-later
"""From addresses to the functions of a guest or of its host, and flame graphs of those."""
