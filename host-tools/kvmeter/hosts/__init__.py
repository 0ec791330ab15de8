# SPDX-License-Identifier: GPL-2.0-or-later
"""The machines that KVM runs on: this one, or a lab that an emulator provides."""
