# SPDX-License-Identifier: GPL-2.0-or-later
"""Experiments: their definitions, their schedule, and the results that they leave."""
