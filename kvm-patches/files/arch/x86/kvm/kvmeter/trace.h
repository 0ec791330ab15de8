/* SPDX-License-Identifier: GPL-2.0 */
#if !defined(_TRACE_KVMETER_H) || defined(TRACE_HEADER_MULTI_READ)
#define _TRACE_KVMETER_H

#include <linux/tracepoint.h>

#undef TRACE_SYSTEM
#define TRACE_SYSTEM kvmeter

TRACE_EVENT(kvmeter_cr3_write,
	TP_PROTO(struct kvm_vcpu *vcpu, u64 old_cr3, u64 new_cr3),
	TP_ARGS(vcpu, old_cr3, new_cr3),

	TP_STRUCT__entry(
		__field(unsigned int, vcpu_id)
		__field(u64, old_cr3)
		__field(u64, new_cr3)
		__field(u64, rip)
	),

	TP_fast_assign(
		__entry->vcpu_id = vcpu->vcpu_id;
		__entry->old_cr3 = old_cr3;
		__entry->new_cr3 = new_cr3;
		__entry->rip = kvm_rip_read(vcpu);
	),

	TP_printk("vcpu %u old 0x%llx new 0x%llx rip 0x%llx", __entry->vcpu_id,
		  __entry->old_cr3, __entry->new_cr3, __entry->rip)
);

TRACE_EVENT(kvmeter_invpcid,
	TP_PROTO(struct kvm_vcpu *vcpu, unsigned int type, unsigned int pcid),
	TP_ARGS(vcpu, type, pcid),

	TP_STRUCT__entry(
		__field(unsigned int, vcpu_id)
		__field(unsigned int, type)
		__field(unsigned int, pcid)
	),

	TP_fast_assign(
		__entry->vcpu_id = vcpu->vcpu_id;
		__entry->type = type;
		__entry->pcid = pcid;
	),

	TP_printk("vcpu %u type %u pcid 0x%x", __entry->vcpu_id, __entry->type,
		  __entry->pcid)
);

#endif /* _TRACE_KVMETER_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH kvmeter
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_FILE trace

/* This part must be outside protection */
#include <trace/define_trace.h>
