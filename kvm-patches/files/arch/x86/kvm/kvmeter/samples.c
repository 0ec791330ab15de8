// SPDX-License-Identifier: GPL-2.0
/*
 * Sample the guest's state at exits, for as long as root holds a file open.
 *
 * While any vCPU is sampled, the static call to the vendor's vcpu_run() goes to
 * a wrapper.  That sees the fastpath's exits too, and otherwise costs not even
 * the NOP of a static key.
 */
#include <linux/debugfs.h>
#include <linux/highmem.h>
#include <linux/kvm_host.h>
#include <linux/prandom.h>
#include <linux/random.h>
#include <linux/timekeeping.h>
#include <linux/vmalloc.h>

#include <asm/kvmeter_sample.h>

#include "kvmeter/compat.h"
#include "kvmeter/samples.h"
#include "kvmeter/traps.h"

#define NR_SAMPLES	1024
#define DEFAULT_PERIOD	512
#define MAX_PERIOD	BIT(20)
#define MAX_TEXT	64

/* The bit of CR3 that picks the user's tables, under Linux's PTI. */
#define PTI_USER_ROOT	BIT_ULL(12)

/* Belongs to the open file, which may outlive the vCPU. */
struct kvmeter_sampler {
	/* Protected by kvmeter_sampler_lock.  NULL once the vCPU is gone. */
	struct kvm_vcpu *vcpu;

	u32 period;
	u32 name_offset;
	u64 task_offset;

	/* Only the vCPU writes these. */
	struct rnd_state random;
	u32 lost;
	u32 head;

	struct mutex read_lock;
	u32 tail;

	struct kvmeter_sample ring[NR_SAMPLES];
};

static DEFINE_MUTEX(kvmeter_sampler_lock);
static unsigned int nr_samplers;

DEFINE_STATIC_CALL_NULL(kvmeter_vendor_run, *kvm_x86_ops.vcpu_run);

static const char reason_names[][sizeof_field(struct kvmeter_sample, reason)] = {
#define KVMETER_ROW(name, ...) \
	[KVMETER_REASON(name)] = #name
#include <asm/kvmeter_reasons.h>
};

/*
 * Read within one page.  Unlike a user access, this takes no page fault, and
 * refuses a memslot that maps a device.
 */
static bool read_physical(struct kvm_vcpu *vcpu, gpa_t gpa, void *data, size_t size)
{
	unsigned long hva = kvm_vcpu_gfn_to_hva_prot(vcpu, gpa_to_gfn(gpa), NULL);
	struct page *page;
	void *mapped;

	if (kvm_is_error_hva(hva) || !get_user_page_fast_only(hva, 0, &page))
		return false;

	mapped = kmap_local_page(page);
	size = copy_mc_to_kernel(data, mapped + offset_in_page(gpa), size);
	kunmap_local(mapped);
	put_page(page);
	return !size;
}

/* For long mode.  KVM's own walker may sleep, and sets accessed bits. */
static gpa_t translate(struct kvm_vcpu *vcpu, u64 root, u64 gva)
{
	int level = kvm_is_cr4_bit_set(vcpu, X86_CR4_LA57) ? 5 : 4;
	u64 entry = root, offset_mask;
	int shift;

	do {
		shift = PAGE_SHIFT + 9 * --level;
		if (!read_physical(vcpu, (entry & GENMASK_ULL(51, PAGE_SHIFT)) +
					 ((gva >> shift) & 511) * sizeof(entry),
				   &entry, sizeof(entry)) ||
		    !(entry & _PAGE_PRESENT))
			return INVALID_GPA;
	} while (level && !(entry & _PAGE_PSE));

	offset_mask = BIT_ULL(shift) - 1;
	return (entry & GENMASK_ULL(51, shift)) | (gva & offset_mask);
}

/* Returns how many bytes came before the first page that can't be read. */
static size_t read_virtual(struct kvm_vcpu *vcpu, u64 root, u64 gva, void *data,
			   size_t size)
{
	size_t done, part;
	gpa_t gpa;

	for (done = 0; done < size; done += part) {
		gpa = translate(vcpu, root, gva + done);
		part = min_t(size_t, size - done, PAGE_SIZE - offset_in_page(gpa));
		if (gpa == INVALID_GPA || !read_physical(vcpu, gpa, data + done, part))
			break;
	}
	return done;
}

static u64 kernel_gs_base(struct kvm_vcpu *vcpu, int cpl)
{
	struct msr_data msr = { .index = MSR_KERNEL_GS_BASE, .host_initiated = true };
	u64 base = kvm_x86_call(get_segment_base)(vcpu, VCPU_SREG_GS);

	/* A kernel's entry code runs on the user's GS until it has done SWAPGS. */
	if (!cpl && (s64)base < 0)
		return base;

	return kvm_x86_call(get_msr)(vcpu, &msr) ? 0 : msr.data;
}

static void read_task_name(struct kvm_vcpu *vcpu, struct kvmeter_sampler *sampler,
			   struct kvmeter_sample *sample)
{
	u64 pointer = READ_ONCE(sampler->task_offset);
	u64 root = sample->cr3, task;

	if (!pointer)
		return;

	pointer += kernel_gs_base(vcpu, sample->cpl);
	while (read_virtual(vcpu, root, pointer, &task, sizeof(task)) != sizeof(task)) {
		if (!(root & PTI_USER_ROOT))
			return;
		root &= ~PTI_USER_ROOT;
	}
	read_virtual(vcpu, root, task + READ_ONCE(sampler->name_offset),
		     sample->task_name, sizeof(sample->task_name));
}

/* IRQs are off, and only the fastpath has dealt with the exit. */
static void take_sample(struct kvm_vcpu *vcpu, struct kvmeter_sampler *sampler,
			u32 period)
{
	struct kvmeter_sample *sample = &sampler->ring[sampler->head % NR_SAMPLES];
	unsigned long reason;

	/* Pairs with the release in samples_read(). */
	if (sampler->head - smp_load_acquire(&sampler->tail) == NR_SAMPLES) {
		WRITE_ONCE(sampler->lost, sampler->lost + 1);
		return;
	}

	memset(sample, 0, offsetof(struct kvmeter_sample, stack));
	reason = kvm_x86_call(kvmeter_last_exit)(vcpu, &sample->rip, &sample->cr3);
	if (reason == KVMETER_NO_REASON || reason == KVMETER_REASON(entry_failed))
		return;

	memcpy(sample->reason, reason_names[reason], sizeof(sample->reason));
	sample->time_ns = ktime_get_mono_fast_ns();
	sample->rsp = kvm_rsp_read(vcpu);
	sample->rbp = vcpu->arch.regs[VCPU_REGS_RBP];
	sample->cpl = kvm_x86_call(get_cpl)(vcpu);
	sample->period = period;

	if (is_guest_mode(vcpu)) {
		sample->flags = KVMETER_SAMPLE_L2;
	} else if (is_long_mode(vcpu)) {
		guard(srcu)(&vcpu->kvm->srcu);

		sample->stack_size = read_virtual(vcpu, sample->cr3, sample->rsp,
						  sample->stack, sizeof(sample->stack));
		read_task_name(vcpu, sampler, sample);
	}

	/* Pairs with the acquire in samples_read(). */
	smp_store_release(&sampler->head, sampler->head + 1);
}

static noinline fastpath_t run_and_sample(struct kvm_vcpu *vcpu, u64 run_flags)
{
	fastpath_t ret = static_call(kvmeter_vendor_run)(vcpu, run_flags);
	/* Not before: RCU takes a CPU that runs a guest for quiescent. */
	struct kvmeter_sampler *sampler = rcu_dereference_sched(vcpu->kvmeter_sampler);
	u32 period;

	/* The VM may have become protected since the file was opened. */
	if (!sampler || kvmeter_is_protected(vcpu->kvm)) {
		WRITE_ONCE(vcpu->kvmeter_countdown, DEFAULT_PERIOD);
		return ret;
	}

	/* A fixed interval could keep in step with a loop in the guest. */
	period = READ_ONCE(sampler->period);
	WRITE_ONCE(vcpu->kvmeter_countdown,
		   1 + reciprocal_scale(prandom_u32_state(&sampler->random), 2 * period - 1));
	take_sample(vcpu, sampler, period);
	return ret;
}

static fastpath_t run_and_count_down(struct kvm_vcpu *vcpu, u64 run_flags)
{
	int left = READ_ONCE(vcpu->kvmeter_countdown) - 1;

	if (unlikely(left <= 0))
		return run_and_sample(vcpu, run_flags);

	WRITE_ONCE(vcpu->kvmeter_countdown, left);
	return static_call(kvmeter_vendor_run)(vcpu, run_flags);
}

/* If a running vCPU overwrites the countdown, the old one merely runs out first. */
static void set_period(struct kvmeter_sampler *sampler, u32 period)
{
	if (period == sampler->period)
		return;

	WRITE_ONCE(sampler->period, period);
	WRITE_ONCE(sampler->vcpu->kvmeter_countdown, 1 + get_random_u32_below(period));
}

static int attach(struct kvmeter_sampler *sampler, struct kvm_vcpu *vcpu)
{
	guard(mutex)(&kvmeter_sampler_lock);

	if (rcu_access_pointer(vcpu->kvmeter_sampler))
		return -EBUSY;

	sampler->vcpu = vcpu;
	set_period(sampler, DEFAULT_PERIOD);
	rcu_assign_pointer(vcpu->kvmeter_sampler, sampler);

	if (!nr_samplers++) {
		static_call_update(kvmeter_vendor_run, kvm_x86_ops.vcpu_run);
		static_call_update(kvm_x86_vcpu_run, run_and_count_down);
	}
	return 0;
}

static void detach(struct kvm_vcpu *vcpu)
{
	struct kvmeter_sampler *sampler;

	sampler = rcu_replace_pointer(vcpu->kvmeter_sampler, NULL,
				      lockdep_is_held(&kvmeter_sampler_lock));
	if (!sampler)
		return;

	sampler->vcpu = NULL;
	if (!--nr_samplers)
		static_call_update(kvm_x86_vcpu_run, kvm_x86_ops.vcpu_run);
}

/* For a vCPU that is being destroyed. */
void kvmeter_stop_sampling(struct kvm_vcpu *vcpu)
{
	guard(mutex)(&kvmeter_sampler_lock);

	detach(vcpu);
}

static int samples_open(struct inode *inode, struct file *file)
{
	struct kvm_vcpu *vcpu = inode->i_private;
	struct kvmeter_sampler *sampler;
	int r;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (kvmeter_is_protected(vcpu->kvm))
		return -EOPNOTSUPP;

	sampler = __vmalloc(sizeof(*sampler), GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	if (!sampler)
		return -ENOMEM;

	mutex_init(&sampler->read_lock);
	prandom_seed_state(&sampler->random, get_random_u64());

	r = attach(sampler, vcpu);
	if (r) {
		vfree(sampler);
		return r;
	}

	file->private_data = sampler;
	return stream_open(inode, file);
}

static int samples_release(struct inode *inode, struct file *file)
{
	struct kvmeter_sampler *sampler = file->private_data;

	scoped_guard(mutex, &kvmeter_sampler_lock) {
		if (sampler->vcpu)
			detach(sampler->vcpu);
	}

	kvfree_rcu_mightsleep(sampler);
	return 0;
}

static ssize_t samples_read(struct file *file, char __user *buffer, size_t size,
			    loff_t *offset)
{
	struct kvmeter_sampler *sampler = file->private_data;
	const size_t each = sizeof(*sampler->ring);
	struct kvmeter_sample *sample;
	size_t done = 0;
	u32 head;

	if (size < each)
		return -EINVAL;

	guard(mutex)(&sampler->read_lock);

	/* Pairs with the release in take_sample(). */
	head = smp_load_acquire(&sampler->head);

	for (; sampler->tail != head && size - done >= each; done += each) {
		sample = &sampler->ring[sampler->tail % NR_SAMPLES];
		sample->lost = READ_ONCE(sampler->lost);
		if (copy_to_user(buffer + done, sample, each))
			return done ?: -EFAULT;

		/* Pairs with the acquire in take_sample(). */
		smp_store_release(&sampler->tail, sampler->tail + 1);
	}
	return done;
}

/* debugfs lets no call in once the files are removed, so the vCPU is there. */
static ssize_t samples_write(struct file *file, const char __user *buffer,
			     size_t size, loff_t *offset)
{
	struct kvmeter_sampler *sampler = file->private_data;
	char text[MAX_TEXT] = {}, excess;
	u32 period, name_offset;
	u64 task_offset;

	if (size >= sizeof(text))
		return -EINVAL;
	if (copy_from_user(text, buffer, size))
		return -EFAULT;
	if (sscanf(text, "period=%u task=%llu name=%u %c", &period, &task_offset,
		   &name_offset, &excess) != 3 || !period || period > MAX_PERIOD)
		return -EINVAL;

	guard(mutex)(&kvmeter_sampler_lock);

	set_period(sampler, period);
	WRITE_ONCE(sampler->name_offset, name_offset);
	WRITE_ONCE(sampler->task_offset, task_offset);
	return size;
}

static const struct file_operations samples_fops = {
	.owner	 = THIS_MODULE,
	.open	 = samples_open,
	.release = samples_release,
	.read	 = samples_read,
	.write	 = samples_write,
};

void kvmeter_create_samples_file(struct kvm_vcpu *vcpu, struct dentry *dir)
{
	debugfs_create_file("kvmeter_samples", 0600, dir, vcpu, &samples_fops);
}
