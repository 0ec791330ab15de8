// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * describe-system [FILE]...: say what this system really has, which may not be what it was asked
 * for, and the first line of each FILE that exists.
 */
#include <cpuid.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define SWITCHES "/sys/module/kvmeter/parameters"
#define CLOCKSOURCE "/sys/devices/system/clocksource/clocksource0"
#define CPUS "/sys/devices/system/cpu"

static void say(const char *prefix, const char *name, const char *value)
{
	printf("kvmeter-observed: %s%s=%.*s\n", prefix, name, (int)strcspn(value, "\n"), value);
}

/* The first line of a file, or the value of the first that starts with `key`. */
static void say_file(const char *prefix, const char *name, const char *path, const char *key)
{
	FILE *file = fopen(path, "r");
	char *line = NULL;
	size_t size;

	if (!file)
		return;
	while (getline(&line, &size, file) > 0) {
		const char *colon = strstr(line, ": ");

		if (!key || (colon && !strncmp(line, key, strlen(key)))) {
			say(prefix, name, key ? colon + 2 : line);
			break;
		}
	}
	free(line);
	fclose(file);
}

static void say_directory(const char *prefix, const char *name)
{
	DIR *directory = opendir(name);
	struct dirent *entry;
	char path[512];

	while (directory && (entry = readdir(directory))) {
		snprintf(path, sizeof(path), "%s/%s", name, entry->d_name);
		if (entry->d_name[0] != '.')
			say_file(prefix, entry->d_name, path, NULL);
	}
	if (directory)
		closedir(directory);
}

enum { EBX = 1, ECX, EDX };

/* The features that can be masked. The kernel's flags show what it uses, not what it was offered. */
static const struct {
	const char *name;
	unsigned int leaf, word, bit;
} features[] = {
	{ "pcid", 1, ECX, 17 }, { "invpcid", 7, EBX, 10 }, { "smep", 7, EBX, 7 },
	{ "smap", 7, EBX, 20 }, { "fsgsbase", 7, EBX, 0 }, { "umip", 7, ECX, 2 },
	{ "pku", 7, ECX, 3 }, { "erms", 7, EBX, 9 }, { "fsrm", 7, EDX, 4 },
	{ "md-clear", 7, EDX, 10 }, { "flush-l1d", 7, EDX, 28 }, { "spec-ctrl", 7, EDX, 26 },
	{ "stibp", 7, EDX, 27 }, { "ssbd", 7, EDX, 31 }, { "ibpb", 0x80000008, EBX, 12 },
	{ "ibrs", 0x80000008, EBX, 14 }, { "amd-stibp", 0x80000008, EBX, 15 },
	{ "amd-ssbd", 0x80000008, EBX, 24 }, { "virt-ssbd", 0x80000008, EBX, 25 },
};

static void say_cpuid(void)
{
	char present[256] = "";

	for (size_t i = 0; i < sizeof(features) / sizeof(*features); i++) {
		unsigned int words[4] = { 0 };

		__get_cpuid_count(features[i].leaf, 0, words, words + EBX, words + ECX, words + EDX);
		if (words[features[i].word] >> features[i].bit & 1)
			strcat(strcat(present, " "), features[i].name);
	}
	say("", "cpuid", present + !!*present);
}

int main(int argc, char **argv)
{
	struct utsname system;
	char cpus[24];

	uname(&system);
	printf("\n");
	say("", "kernel", system.release);
	say_file("", "command_line", "/proc/cmdline", NULL);
	say_file("", "cpu", "/proc/cpuinfo", "model name");
	snprintf(cpus, sizeof(cpus), "%ld", sysconf(_SC_NPROCESSORS_ONLN));
	say("", "cpus", cpus);
	say_file("", "microcode", "/proc/cpuinfo", "microcode");
	say_file("", "flags", "/proc/cpuinfo", "flags");
	say_cpuid();
	say_directory("kvmeter.", SWITCHES);
	say_directory("", CPUS "/vulnerabilities");
	say_file("", "its", CPUS "/vulnerabilities/indirect_target_selection", NULL);
	say_file("", "smt", CPUS "/smt/control", NULL);
	say_file("", "governor", CPUS "/cpu0/cpufreq/scaling_governor", NULL);
	say_file("", "no_turbo", CPUS "/intel_pstate/no_turbo", NULL);
	say_file("", "boost", CPUS "/cpufreq/boost", NULL);
	say_file("", "ept", "/sys/module/kvm_intel/parameters/ept", NULL);
	say_file("", "npt", "/sys/module/kvm_amd/parameters/npt", NULL);
	say_file("", "huge_pages", "/sys/kernel/mm/transparent_hugepage/enabled", NULL);
	say_file("", "clocksource", CLOCKSOURCE "/current_clocksource", NULL);
	for (int i = 1; i < argc; i++)
		say_file("", argv[i], argv[i], NULL);
	return 0;
}
