#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# Install the system packages and the virtual environment that a checkout needs.
# With "test", also what the tests and benchmarks need.
set -eu
cd "$(dirname "$0")/../.."
lists=host-tools/scripts/debian-packages.txt
[ "${1-}" != test ] || lists="$lists host-tools/scripts/debian-test-packages.txt"
# shellcheck disable=SC2086
packages=$(grep -hv '^#' $lists)

install_packages() {
	missing=
	for package in $packages; do
		status=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) || true
		[ "$status" = installed ] || missing="$missing $package"
	done
	[ -n "$missing" ] || return 0
	echo "Installing:$missing" >&2
	sudo=
	if [ "$(id -u)" != 0 ]; then
		command -v sudo >/dev/null || {
			echo "There is no sudo here. As root, run: apt-get install$missing" >&2
			exit 2
		}
		sudo=sudo
	fi
	# One unreachable third-party repository should not stop the install.
	$sudo apt-get update -qq >&2 || true
	# shellcheck disable=SC2086
	$sudo env DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends $missing >&2
}

# Elsewhere, "kvmeter build" names each program, library and file that it misses.
if grep -qx 'ID=debian' /etc/os-release 2>/dev/null; then
	install_packages
fi

if ! cmp -s pyproject.toml .venv/installed.toml; then
	python3 -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || {
		echo "kvmeter needs python3, 3.11 or newer, with its venv module." >&2
		exit 2
	}
	echo "Setting up .venv" >&2
	python3 -m venv .venv
	.venv/bin/pip install --quiet --editable '.[dev]' >&2
	cp pyproject.toml .venv/installed.toml
fi
