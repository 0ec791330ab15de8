// SPDX-License-Identifier: GPL-2.0
/* Count the guest's CR3 writes, INVPCIDs and INVLPGs. */
#include <linux/kvm_host.h>
#include <linux/nospec.h>

#include "kvmeter/compat.h"
#include "kvmeter/paging.h"
#include "mmu.h"
#include "x86.h"

#define CREATE_TRACE_POINTS
#include "kvmeter/trace.h"

/* Linux's PTI flips bit 12 of CR3 and, with PCID, bit 11 as well. */
#define PTI_PAGE_TABLE_BIT	BIT_ULL(12)
#define PTI_PCID_BIT		BIT_ULL(11)

void kvmeter_set_observed(struct kvm_vcpu *vcpu, struct kvmeter_observed *stat,
			  bool observed)
{
	if (stat->now == observed)
		return;

	/* Nothing can have been missed before the first entry. */
	if (vcpu->arch.last_vmentry_cpu != -1)
		WRITE_ONCE(stat->changes, stat->changes + 1);
	WRITE_ONCE(stat->now, observed);
}

void kvmeter_observe_events(struct kvm_vcpu *vcpu, u32 trapped)
{
	int i;

	/* Shadow paging intercepts all of them for its own sake. */
	for (i = 0; i < KVMETER_NR_EVENTS; i++)
		kvmeter_set_observed(vcpu, &vcpu->stat.paging.observed[i],
				     !tdp_enabled || (trapped & BIT(i)));
}

/*
 * KVM sees a few events even while it doesn't intercept them all, e.g. in the
 * emulator, and never sees all of L2's.  Ignore both, so that a count is whole
 * for the time that it covers.
 */
static bool kvmeter_is_counted(struct kvm_vcpu *vcpu, u32 event)
{
	return vcpu->stat.paging.observed[__ffs(event)].now &&
	       !is_guest_mode(vcpu);
}

/* kvm_set_cr3(), for a write by the guest, as opposed to a load by RSM. */
int kvmeter_set_cr3(struct kvm_vcpu *vcpu, unsigned long cr3)
{
	struct kvmeter_paging_stat *stat = &vcpu->stat.paging;
	u64 old_cr3 = kvm_read_cr3(vcpu);
	int r;

	r = kvm_set_cr3(vcpu, cr3);
	if (r || !kvmeter_is_counted(vcpu, KVMETER_EVENT_CR3))
		return r;

	++stat->cr3_writes;
	/* Without CR4.PCIDE the bit is reserved, and the write has faulted. */
	if (cr3 & BIT_ULL(X86_CR3_PCID_NOFLUSH_BIT))
		++stat->cr3_writes_noflush;
	else
		++stat->cr3_writes_flush;

	if (((old_cr3 ^ kvm_read_cr3(vcpu)) & ~PTI_PCID_BIT) == PTI_PAGE_TABLE_BIT)
		++stat->cr3_bit12_flips;

	trace_kvmeter_cr3_write(vcpu, old_cr3, cr3);
	return 0;
}
KVMETER_EXPORT(kvmeter_set_cr3);

/* kvm_mmu_invlpg(), for the INVLPG instruction, as opposed to INVLPGA. */
void kvmeter_invlpg(struct kvm_vcpu *vcpu, gva_t gva)
{
	kvm_mmu_invlpg(vcpu, gva);

	/*
	 * A guest that expects to run INVLPG itself may rely on it dropping all
	 * paging-structure caches, which INVVPID doesn't promise.  And INVLPGA
	 * has errata under NPT.
	 */
	if (tdp_enabled && kvmeter_is_counted(vcpu, KVMETER_EVENT_INVLPG))
		kvm_make_request(KVM_REQ_TLB_FLUSH_GUEST, vcpu);

	if (kvmeter_is_counted(vcpu, KVMETER_EVENT_INVLPG))
		++vcpu->stat.paging.invlpg_insns;
}
KVMETER_EXPORT(kvmeter_invlpg);

/* Call once the instruction can no longer fault. */
void kvmeter_count_invpcid(struct kvm_vcpu *vcpu, unsigned long type,
			   unsigned long pcid)
{
	struct kvmeter_paging_stat *stat = &vcpu->stat.paging;

	if (type >= ARRAY_SIZE(stat->invpcid) ||
	    !kvmeter_is_counted(vcpu, KVMETER_EVENT_INVPCID))
		return;

	++stat->invpcid[array_index_nospec(type, ARRAY_SIZE(stat->invpcid))];
	trace_kvmeter_invpcid(vcpu, type, pcid);
}
