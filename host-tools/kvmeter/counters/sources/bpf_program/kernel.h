/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What we read of the kernel's structures. Only names and kinds matter here, since the offsets
 * come from the running kernel. libbpf ignores a suffix such as ___new on the name of a type.
 */

/* Any two structures would do that begin with numbers of eight and four bytes. */
struct timespec64 {
	s64 tv_sec;
};

struct refcount_struct {
	u32 refs;
};

struct task_struct {
	int pid;
} RELOCATED;

struct kvm_vcpu {
	u32 cpu;
	int vcpu_id;
	struct {
		u64 regs[1];
		u32 regs_avail;
	} RELOCATED arch;
	struct {
		struct {
			u64 blocking;
		} RELOCATED generic;
	} RELOCATED stat;
} RELOCATED;

struct kvm_vcpu___new {
	struct {
		u64 regs_avail[1];
	} RELOCATED arch;
} RELOCATED;

enum kvm_reg { VCPU_EXREG_EXIT_INFO_1 };
enum kvm_reg___new { VCPU_REG_EXIT_INFO_1 };

union vmx_exit_reason {
	u32 full;
} RELOCATED;

struct vcpu_vmx {
	union vmx_exit_reason exit_reason;
	u64 exit_qualification;
	u32 exit_intr_info;
} RELOCATED;

struct vcpu_vmx___new {
	struct {
		union vmx_exit_reason exit_reason;
		u64 exit_qualification;
		u32 exit_intr_info;
	} RELOCATED vt;
} RELOCATED;

struct vmcb {
	struct {
		u32 exit_code;
		u64 exit_info_1;
	} RELOCATED control;
} RELOCATED;

struct vcpu_svm {
	struct vmcb *vmcb;
} RELOCATED;

/* Both vendors' structures begin with their struct kvm_vcpu. */
#define VMX_FIELD(vcpu, field)					\
	(HAS_FIELD(((struct vcpu_vmx___new *)(vcpu))->vt) ?	\
	 (void *)&((struct vcpu_vmx___new *)(vcpu))->vt.field :	\
	 (void *)&((struct vcpu_vmx *)(vcpu))->field)

/* Eight bytes of kernel memory. `direct` needs bpf_rdonly_cast, and saves a call. */
INLINE u64 peek(const void *address, bool direct)
{
	u64 value;

	if (direct)
		return ((struct timespec64 *)
			bpf_rdonly_cast(address, TYPE_ID(struct timespec64)))->tv_sec;
	probe_read(&value, sizeof(value), address);
	return value;
}

/* The verifier of Linux 6.1 loses track of the bounds of half of a larger read. */
INLINE u32 peek32(const void *address, bool direct)
{
	u32 value;

	if (direct)
		return ((struct refcount_struct *)
			bpf_rdonly_cast(address, TYPE_ID(struct refcount_struct)))->refs;
	probe_read(&value, sizeof(value), address);
	return value;
}

/* Whether KVM has read this exit's qualification (0) or interruption (1) from the VMCS. */
INLINE bool vmx_has_read(struct kvm_vcpu *vcpu, u32 which)
{
	struct kvm_vcpu___new *new = (void *)vcpu;
	u64 cached, first;

	if (HAS_FIELD(new->arch.regs_avail))
		cached = peek(&new->arch.regs_avail, 0);
	else
		cached = peek(&vcpu->arch.regs_avail, 0);
	if (HAS_ENUMERATOR(enum kvm_reg___new, VCPU_REG_EXIT_INFO_1))
		first = ENUMERATOR(enum kvm_reg___new, VCPU_REG_EXIT_INFO_1);
	else
		first = ENUMERATOR(enum kvm_reg, VCPU_EXREG_EXIT_INFO_1);
	return cached >> (first + which) & 1;
}
