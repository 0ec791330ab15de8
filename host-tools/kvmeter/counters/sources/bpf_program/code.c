// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Count one VM's exits by their guest address. bpf_code.py reads the result.
 *
 * On Intel, KVM has not yet read the guest's RIP when the raw tracepoint fires, so this uses the
 * ordinary one. That costs more, but it has every field, and so this program needs no BTF.
 */
#include "bpf.h"

char licence[] SEC("license") = "GPL";

#define ADDRESSES	16384
#define REASONS		1024
#define THREADS		4096

enum { MAP_LRU_HASH = 9, IF_ABSENT = 1 };
enum { ISA_VMX = 1 };
enum { INTEL = 1, TOTAL = 2, EARLY = 4, L2 = 8 };

static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) =
	(void *)2;

/* As since Linux 5.10. The loader checks that it still holds. */
struct exit_event {
	u64 common;
	u32 code;
	u64 rip;
	u32 isa;
	u64 info1, info2;
	u32 interruption;
};

struct site {
	u64 address;
	u32 code;
	u16 detail, flags;
};

struct sums {
	u64 count, ns;
};

struct thread {
	struct site open;
	/* When the open exit began, moved forward by any halt. It is 0 if none is open. */
	u64 since;
	u64 was_in_upper_half;
};

#define MAP(name, kind, entries, key, value)		\
	struct {					\
		PROPERTY(type, kind);			\
		PROPERTY(max_entries, entries);		\
		PROPERTY(key_size, sizeof(key));	\
		PROPERTY(value_size, sizeof(value));	\
	} name SEC(".maps")

/* The id of the VM's process. Nothing is counted while it is 0. */
MAP(watched, MAP_ARRAY, 1, u32, u32);
MAP(threads, MAP_HASH, THREADS, u32, struct thread);
/*
 * The guest chooses these keys. The first ones stay, and of the later ones a new one replaces one
 * that is long unused. So a scan of addresses hides neither a storm before it nor one after it.
 */
MAP(first_sites, MAP_HASH, ADDRESSES, struct site, struct sums);
MAP(later_sites, MAP_LRU_HASH, ADDRESSES, struct site, struct sums);
/* These have no address, so that they still count the exits of a site that was replaced. */
MAP(totals, MAP_HASH, REASONS, struct site, struct sums);

static const u64 zeros[sizeof(struct thread) / sizeof(u64)];

INLINE void *entry_for(void *map, const void *key)
{
	void *found = map_lookup(map, key);

	if (likely(found))
		return found;
	map_update(map, key, zeros, IF_ABSENT);
	return map_lookup(map, key);
}

INLINE struct thread *this_thread(void)
{
	u64 ids = current_ids();
	u32 first = 0, thread = ids, *process = map_lookup(&watched, &first);

	return process && *process == ids >> 32 ? entry_for(&threads, &thread) : NULL;
}

INLINE struct sums *sums_of(struct site *site)
{
	return entry_for(&first_sites, site) ?: entry_for(&later_sites, site);
}

/* Several vCPUs may be at one site at once. */
INLINE void add_to(struct sums *sums, u64 count, u64 ns)
{
	if (sums && count)
		__sync_fetch_and_add(&sums->count, count);
	if (sums && ns)
		__sync_fetch_and_add(&sums->ns, ns);
}

INLINE void add(struct site *site, u64 count, u64 ns)
{
	struct site reason = { 0, site->code, site->detail, (site->flags & INTEL) | TOTAL };

	add_to(entry_for(&totals, &reason), count, ns);
	add_to(sums_of(site), count, ns);
}

/* Only the bits that reason_codes.py needs to split an exit's code into several reasons. */
INLINE u16 detail_of(u32 code, bool intel, u64 info, u32 interruption)
{
	enum { VMX_EXCEPTION_OR_NMI = 0, VMX_CR_ACCESS = 28 };
	enum { SVM_MSR = 0x7c, SVM_NPF = 0x400, SVM_AVIC_ACCESS = 0x402 };

	if (intel && (u16)code == VMX_EXCEPTION_OR_NMI)
		return interruption & 0x7ff;
	if (intel)
		return (u16)code == VMX_CR_ACCESS ? info & 0x3f : 0;
	if (code == SVM_MSR)
		return info & 1;
	if (code == SVM_NPF)
		return info & 8;
	return code == SVM_AVIC_ACCESS ? info & 0xff0 : 0;
}

SEC("tracepoint/kvm/kvm_exit") int on_exit(volatile struct exit_event *event)
{
	struct thread *thread = this_thread();
	bool intel = event->isa == ISA_VMX;

	if (thread) {
		thread->was_in_upper_half |= event->rip >> 63;
		thread->open = (struct site) {
			event->rip, event->code,
			detail_of(event->code, intel, event->info1, event->interruption),
			(intel ? INTEL : 0) | (thread->was_in_upper_half ? 0 : EARLY),
		};
		add(&thread->open, 1, 0);
		thread->since = now_ns();
	}
	/* A 0 would hide the event from anyone who runs perf. */
	return 1;
}

/* This follows kvm_exit if the exit came from a guest of the guest. */
SEC("raw_tp/kvm_nested_vmexit") int on_nested_exit(void *arguments)
{
	struct thread *thread = this_thread();

	if (thread && thread->since) {
		add_to(sums_of(&thread->open), -1, 0);
		thread->open.flags |= L2;
		add_to(sums_of(&thread->open), 1, 0);
	}
	return 0;
}

SEC("raw_tp/kvm_vcpu_wakeup") int on_halt_end(u64 *arguments)
{
	struct thread *thread = this_thread();

	if (thread && thread->since)
		thread->since += arguments[0];
	return 0;
}

SEC("raw_tp/kvm_entry") int on_entry(void *arguments)
{
	struct thread *thread = this_thread();
	s64 took;

	if (!thread || !thread->since)
		return 0;
	took = now_ns() - thread->since;
	thread->since = 0;
	if (took > 0)
		add(&thread->open, 0, took);
	return 0;
}
