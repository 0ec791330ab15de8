// SPDX-License-Identifier: GPL-2.0
/* Test kvmeter's stats, traps, timing, samples and CPUID attribute. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <asm/kvmeter.h>
#include <asm/kvmeter_sample.h>

#include "kvm_util.h"
#include "kvmeter_compat.h"
#include "processor.h"
#include "svm_util.h"
#include "test_util.h"
#include "vmx.h"

#define ALL_EVENTS (KVMETER_EVENT_CR3 | KVMETER_EVENT_INVPCID | KVMETER_EVENT_INVLPG)
#define NOFLUSH		BIT_ULL(63)
#define OTHER_PCID	5
#define CPUID_LENGTH	2

/* What one of guest_rounds() does. */
#define NR_FLUSH	7
#define NR_NOFLUSH	11
#define NR_INVPCID	13
#define NR_INVLPG	17
#define NR_CPUID	19

#define HALT_NS		100000000
#define HOG_NS		300000000

#define KVM_DEBUGFS	"/sys/kernel/debug/kvm"
#define NR_BUFFERED	1024
#define TASK_NAME	"fifteen letters"

static struct kvm_vm *vm;
static struct kvm_vcpu *vcpu;
static struct kvm_stats_header header;
static struct kvm_stats_desc *descs;
static int stats_fd;

static struct kvmeter_sample samples[NR_BUFFERED];
static uint8_t sampled_stack[2 * PAGE_SIZE] __aligned(PAGE_SIZE);
static uint64_t sampled_rsp;
static const char sampled_task[] = "12345" TASK_NAME;
static const char * const sampled_percpu[] = { NULL, sampled_task };

static void write_cr3(uint64_t val)
{
	asm volatile("mov %0, %%cr3" : : "r"(val) : "memory");
}

static void do_invpcid(uint64_t type, uint64_t pcid)
{
	uint64_t desc[2] = { pcid, 0x1000 };

	asm volatile("invpcid %0, %1" : : "m"(desc), "r"(type) : "memory");
}

static void guest_events(void)
{
	int i;

	for (i = 0; i < NR_FLUSH; i++)
		write_cr3(get_cr3());
	for (i = 0; i < NR_NOFLUSH; i++)
		write_cr3(get_cr3() | NOFLUSH);
	for (i = 0; i < NR_INVPCID; i++)
		do_invpcid(0, OTHER_PCID);
	for (i = 0; i < NR_INVLPG; i++)
		asm volatile("invlpg 0x1000" : : : "memory");
}

static void guest_rounds(void)
{
	uint32_t a, b, c, d;
	int i;

	for (;;) {
		guest_events();
		for (i = 0; i < NR_CPUID; i++)
			cpuid(0, &a, &b, &c, &d);
		GUEST_SYNC(0);
	}
}

static void guest_invalidations(void)
{
	int i;

	GUEST_SYNC(0);
	for (i = 0; i < NR_INVPCID; i++)
		do_invpcid(0, OTHER_PCID);
	GUEST_SYNC(0);
	for (i = 0; i < NR_INVLPG; i++)
		asm volatile("invlpg 0x1000" : : : "memory");
	GUEST_SYNC(0);
}

/* Without its top bit, the pointer is that of a good descriptor. */
static void guest_noncanonical_descriptor(void)
{
	uint64_t desc[2] = { OTHER_PCID, 0x1000 };
	uint64_t pointer = (uint64_t)desc ^ BIT_ULL(63);
	int vector;

	vector = kvm_asm_safe("invpcid (%%rbx), %%rax", "a"(0ul), "b"(pointer), "m"(desc));
	GUEST_ASSERT_EQ(vector, GP_VECTOR);
	GUEST_SYNC(0);
}

static void guest_change_pcid(void)
{
	GUEST_SYNC(0);
	write_cr3(get_cr3() | OTHER_PCID);
	GUEST_SYNC(0);
}

static void guest_halt(void)
{
	GUEST_SYNC(0);
	asm volatile("cli; hlt");
}

static void cpuid_on_stack(uint64_t rsp)
{
	asm volatile("xchg %0, %%rsp; cpuid; xchg %0, %%rsp"
		     : "+D"(rsp) : : "rax", "rbx", "rcx", "rdx");
}

/* Two reasons take turns, so that sampling in step with them would show. */
static void guest_sampled(void)
{
	int i;

	wrmsr(MSR_KERNEL_GS_BASE, (uint64_t)sampled_percpu);
	for (;;) {
		for (i = 0; i < NR_CPUID; i++) {
			cpuid_on_stack(READ_ONCE(sampled_rsp));
			rdmsr(MSR_IA32_APICBASE);
		}
		GUEST_SYNC(0);
	}
}

/* L1 doesn't preserve L2's registers, so they are of no use after a CPUID. */
static void l2_guest(void)
{
	guest_events();
	GUEST_SYNC(0);
	guest_events();
	GUEST_SYNC(0);
	asm volatile(".rept %c0; cpuid; .endr; ud2" : : "i"(NR_CPUID));
}

/* L1 intercepts nothing that L2 does but its CPUIDs and its final #UD. */
static void l1_guest(void *nested)
{
	if (this_cpu_has(X86_FEATURE_VMX)) {
		GUEST_ASSERT(prepare_for_vmx_operation(nested));
		GUEST_ASSERT(load_vmcs(nested));
		prepare_l2_vmcs(nested, l2_guest);
		vmwrite(CPU_BASED_VM_EXEC_CONTROL,
			(uint32_t)rdmsr(MSR_IA32_VMX_TRUE_PROCBASED_CTLS) |
			CPU_BASED_ACTIVATE_SECONDARY_CONTROLS);
		vmwrite(SECONDARY_VM_EXEC_CONTROL, SECONDARY_EXEC_ENABLE_INVPCID);
		vmwrite(EXCEPTION_BITMAP, BIT(UD_VECTOR));
		GUEST_ASSERT(!vmlaunch());
		while (vmreadz(VM_EXIT_REASON) == EXIT_REASON_CPUID) {
			vmwrite(GUEST_RIP, vmreadz(GUEST_RIP) + CPUID_LENGTH);
			GUEST_ASSERT(!vmresume());
		}
	} else {
		struct svm_test_data *svm = nested;

		prepare_l2_vmcb(svm, l2_guest);
		svm->vmcb->control.intercept_exceptions |= BIT(UD_VECTOR);
		svm->vmcb->control.intercept |= BIT_ULL(INTERCEPT_CPUID);
		do {
			run_guest(svm->vmcb, svm->vmcb_gpa);
			svm->vmcb->save.rip += CPUID_LENGTH;
		} while (svm->vmcb->control.exit_code == SVM_EXIT_CPUID);
	}
	guest_rounds();
}

static void set_traps(uint32_t events, uint32_t budget)
{
	struct kvmeter_traps traps = { events, budget };

	vcpu_device_attr_set(vcpu, KVMETER_TRAPS, 0, &traps);
}

static void set_timing(uint32_t on)
{
	vcpu_device_attr_set(vcpu, KVMETER_TIMING, 0, &on);
}

static void create(void *guest)
{
	struct kvm_sregs sregs;

	vm = vm_create_with_one_vcpu(&vcpu, guest);
	vcpu_sregs_get(vcpu, &sregs);
	sregs.cr4 |= X86_CR4_PCIDE;
	vcpu_sregs_set(vcpu, &sregs);

	/* KVM's module parameters may have turned these on. */
	set_traps(0, 0);
	set_timing(0);

	stats_fd = vcpu_get_stats_fd(vcpu);
	read_stats_header(stats_fd, &header);
	descs = read_stats_descriptors(stats_fd, &header);
}

static void destroy(void)
{
	free(descs);
	close(stats_fd);
	kvm_vm_free(vm);
}

static void run(void)
{
	struct ucall uc;

	vcpu_run(vcpu);
	if (get_ucall(vcpu, &uc) == UCALL_ABORT)
		REPORT_GUEST_ASSERT(uc);
	TEST_ASSERT_EQ(uc.cmd, UCALL_SYNC);
}

static uint64_t sum_of_stat(struct kvm_stats_desc *desc)
{
	uint64_t data[64], sum = 0;
	int i;

	read_stat_data(stats_fd, &header, desc, data, ARRAY_SIZE(data));
	for (i = 0; i < desc->size; i++)
		sum += data[i];
	return sum;
}

/* A histogram gives its number of samples. */
static uint64_t get_stat(const char *name)
{
	int i;

	for (i = 0; i < header.num_desc; i++) {
		if (!strcmp(get_stats_descriptor(descs, i, &header)->name, name))
			return sum_of_stat(get_stats_descriptor(descs, i, &header));
	}
	TEST_FAIL("No stat is called %s", name);
}

static void assert_rounds_counted(int rounds)
{
	TEST_ASSERT_EQ(get_stat("cr3_writes"), rounds * (NR_FLUSH + NR_NOFLUSH));
	TEST_ASSERT_EQ(get_stat("cr3_writes_flush"), rounds * NR_FLUSH);
	TEST_ASSERT_EQ(get_stat("cr3_writes_noflush"), rounds * NR_NOFLUSH);
	TEST_ASSERT_EQ(get_stat("invpcid_address"), rounds * NR_INVPCID);
	TEST_ASSERT_EQ(get_stat("invlpg_insns"), rounds * NR_INVLPG);
}

static void assert_refused(uint32_t group, uint64_t attr, void *val, int error)
{
	int r = __vcpu_device_attr_set(vcpu, group, attr, val);

	TEST_ASSERT(r == -1 && errno == error,
		    "Expected errno %d, got r = %d, errno %d", error, r, errno);
}

/* QEMU reads as many values as the descriptors add up to, then goes by offset. */
static void test_descriptors_tile(void)
{
	uint64_t size = 0, end = 0;
	int i;

	create(guest_rounds);
	for (i = 0; i < header.num_desc; i++) {
		struct kvm_stats_desc *desc = get_stats_descriptor(descs, i, &header);

		size += desc->size * sizeof(uint64_t);
		end = max(end, desc->offset + desc->size * sizeof(uint64_t));
	}
	TEST_ASSERT_EQ(size, end);
	TEST_ASSERT_EQ(pread(stats_fd, &size, sizeof(size), header.data_offset + end), 0);
	destroy();
}

static void test_bad_attributes(void)
{
	struct kvmeter_traps unknown_event = { .events = ALL_EVENTS + 1 };
	struct kvmeter_cpuid cpuid = {};
	uint32_t two = 2;

	create(guest_rounds);
	assert_refused(KVMETER_TRAPS, 0, &unknown_event, EINVAL);
	assert_refused(KVMETER_TRAPS, 1, &unknown_event, ENXIO);
	assert_refused(KVMETER_TRAPS, 0, NULL, EFAULT);
	assert_refused(KVMETER_TIMING, 0, &two, EINVAL);
	/* The vCPU is in long mode, not fresh from a reset. */
	assert_refused(KVMETER_CPUID, 0, &cpuid, EBUSY);
	cpuid.reserved[0] = 1;
	assert_refused(KVMETER_CPUID, 0, &cpuid, EINVAL);
	destroy();
}

static void test_reasons_sum_to_exits(void)
{
	uint64_t sum = 0;
	int i;

	create(guest_rounds);
	run();
	for (i = 0; i < header.num_desc; i++) {
		struct kvm_stats_desc *desc = get_stats_descriptor(descs, i, &header);

		if (!strncmp(desc->name, "exit_", 5) &&
		    (desc->flags & KVM_STATS_UNIT_MASK) == KVM_STATS_UNIT_NONE)
			sum += sum_of_stat(desc);
	}
	TEST_ASSERT_EQ(sum, get_stat("exits"));
	TEST_ASSERT_EQ(get_stat("exit_cpuid"), NR_CPUID);
	TEST_ASSERT_EQ(get_stat("l2_exits"), 0);
	TEST_ASSERT_EQ(get_stat("bus_lock_exits"), 0);
	destroy();
}

static void test_switch(void)
{
	bool shadow = !kvm_is_tdp_enabled();

	create(guest_rounds);
	set_traps(ALL_EVENTS, 0);
	run();
	assert_rounds_counted(1);
	TEST_ASSERT_EQ(get_stat("observed_cr3"), 1);
	TEST_ASSERT_EQ(get_stat("observed_cr3_changes"), 0);

	set_traps(0, 0);
	run();
	assert_rounds_counted(shadow ? 2 : 1);
	TEST_ASSERT_EQ(get_stat("observed_cr3"), shadow);
	TEST_ASSERT_EQ(get_stat("observed_cr3_changes"), !shadow);
	TEST_ASSERT_EQ(get_stat("induced_exits_cr3_write"),
		       shadow ? 0 : NR_FLUSH + NR_NOFLUSH);
	destroy();
}

static void test_timing(void)
{
	create(guest_rounds);
	run();
	TEST_ASSERT_EQ(get_stat("exit_cpuid_ns"), 0);

	set_timing(1);
	run();
	TEST_ASSERT(get_stat("exit_cpuid_ns"), "CPUID exits took no time");
	TEST_ASSERT_EQ(get_stat("exit_class_insn_hist"), NR_CPUID);

	/* Time in userspace is not part of the exit that led there. */
	usleep(200000);
	run();
	TEST_ASSERT(get_stat("time_userspace_ns") >= 200000000, "Lost the sleep");
	TEST_ASSERT(get_stat("exit_io_ns") < get_stat("time_userspace_ns") / 2,
		    "The sleep was charged to the I/O exit");

	set_timing(0);
	run();
	TEST_ASSERT_EQ(get_stat("exit_class_insn_hist"), 2 * NR_CPUID);

	/* Destroying a vCPU that is being timed must release the static key. */
	set_timing(1);
	destroy();
}

static void ignore_signal(int signal)
{
}

/* Wake the halted vCPU, and then keep its CPU from it. */
static void *wake_and_hog(void *vcpu_thread)
{
	struct timespec start;

	while (!get_stat("blocking"))
		usleep(1000);
	usleep(HALT_NS / 1000);

	pthread_kill(*(pthread_t *)vcpu_thread, SIGUSR1);
	clock_gettime(CLOCK_MONOTONIC, &start);
	while (timespec_to_ns(timespec_elapsed(start)) < HOG_NS)
		;
	return NULL;
}

static void test_wakeup_wait_is_not_halt(void)
{
	struct sched_param realtime = { .sched_priority = 1 };
	pthread_t self = pthread_self(), hog;
	uint64_t halted, waited, elapsed;
	cpu_set_t all_cpus, one_cpu;
	struct timespec start;

	TEST_ASSERT_EQ(sched_getaffinity(0, sizeof(all_cpus), &all_cpus), 0);
	CPU_ZERO(&one_cpu);
	CPU_SET(sched_getcpu(), &one_cpu);
	TEST_ASSERT_EQ(sched_setaffinity(0, sizeof(one_cpu), &one_cpu), 0);
	signal(SIGUSR1, ignore_signal);

	create(guest_halt);
	set_timing(1);
	run();

	TEST_ASSERT_EQ(pthread_create(&hog, NULL, wake_and_hog, &self), 0);
	TEST_ASSERT_EQ(pthread_setschedparam(hog, SCHED_FIFO, &realtime), 0);
	clock_gettime(CLOCK_MONOTONIC, &start);
	TEST_ASSERT(__vcpu_run(vcpu) == -1 && errno == EINTR, "Expected a signal");
	elapsed = timespec_to_ns(timespec_elapsed(start));
	pthread_join(hog, NULL);

	halted = get_stat("time_halted_ns");
	waited = get_stat("time_wakeup_wait_ns");
	TEST_ASSERT(halted >= HALT_NS * 0.9 && waited >= HOG_NS * 0.9 &&
		    halted + waited <= elapsed,
		    "Halted for %lu ns and waited for %lu, of %lu", halted, waited, elapsed);
	TEST_ASSERT_EQ(get_stat("time_page_wait_ns"), 0);

	destroy();
	TEST_ASSERT_EQ(sched_setaffinity(0, sizeof(all_cpus), &all_cpus), 0);
}

static void test_budget(void)
{
	struct kvmeter_traps traps;

	create(guest_rounds);
	set_traps(KVMETER_EVENT_CR3, NR_FLUSH + 1);
	run();
	TEST_ASSERT_EQ(get_stat("exit_cr3_write"), NR_FLUSH + 1);
	TEST_ASSERT_EQ(get_stat("cr3_writes_flush"), NR_FLUSH);
	TEST_ASSERT_EQ(get_stat("cr3_writes_noflush"), 1);
	vcpu_device_attr_get(vcpu, KVMETER_TRAPS, 0, &traps);
	TEST_ASSERT_EQ(traps.events, 0);
	destroy();
}

static void assert_run_flushes(int expected)
{
	uint64_t flushes = get_stat("tlb_flush");

	run();
	flushes = get_stat("tlb_flush") - flushes;
	TEST_ASSERT(flushes >= expected, "Expected %d flushes, got %lu",
		    expected, flushes);
}

/* A guest can't see a missing flush on every CPU, so look at what KVM did. */
static void test_invalidations_flush(void)
{
	create(guest_invalidations);
	set_traps(ALL_EVENTS, 0);
	run();
	assert_run_flushes(NR_INVPCID);
	assert_run_flushes(NR_INVLPG);
	destroy();
}

static void test_noncanonical_descriptor_faults(void)
{
	create(guest_noncanonical_descriptor);
	set_traps(KVMETER_EVENT_INVPCID, 0);
	run();
	destroy();
}

static void test_cr3_is_fresh_when_trap_is_set(void)
{
	struct kvm_sregs sregs;

	create(guest_change_pcid);
	run();
	run();
	set_traps(KVMETER_EVENT_CR3, 0);
	vcpu_sregs_get(vcpu, &sregs);
	TEST_ASSERT_EQ(sregs.cr3 & 0xfff, OTHER_PCID);
	destroy();
}

static void create_nested(void)
{
	uint64_t nested;

	create(l1_guest);
	if (kvm_cpu_has(X86_FEATURE_VMX))
		vcpu_alloc_vmx(vm, &nested);
	else
		vcpu_alloc_svm(vm, &nested);
	vcpu_args_set(vcpu, 1, nested);
}

/* Start with traps or without, and switch while L2 is running. */
static void run_nested(uint32_t before, uint32_t after)
{
	create_nested();
	set_traps(before, 0);
	run();
	TEST_ASSERT_EQ(get_stat("guest_mode"), 1);
	set_traps(after, 0);
	run();
	TEST_ASSERT_EQ(get_stat("exit_cr3_write"), 0);
	TEST_ASSERT_EQ(get_stat("exit_invpcid"), 0);
	TEST_ASSERT_EQ(get_stat("exit_invlpg"), 0);

	run();
	TEST_ASSERT_EQ(get_stat("guest_mode"), 0);
	TEST_ASSERT_EQ(get_stat("exit_cr3_write"), after ? NR_FLUSH + NR_NOFLUSH : 0);
	assert_rounds_counted(!!after);
	destroy();
}

static void test_l2_is_never_trapped(void)
{
	run_nested(ALL_EVENTS, 0);
	run_nested(0, ALL_EVENTS);
}

static void test_l2_exits(void)
{
	uint64_t by_chance;

	create_nested();

	/* L2's two syncs are port I/O, which L1 leaves to KVM. */
	run();
	run();
	TEST_ASSERT_EQ(get_stat("l2_exits_io"), 2);
	TEST_ASSERT_EQ(get_stat("l2_exits_reflected"), 0);

	/* L2's CPUIDs and #UD go to L1, whose own round then adds nothing. */
	run();
	TEST_ASSERT_EQ(get_stat("l2_exits_reflected"), NR_CPUID + 1);
	TEST_ASSERT_EQ(get_stat("l2_exits_insn"), NR_CPUID);
	TEST_ASSERT_EQ(get_stat("l2_exits_io"), 2);
	TEST_ASSERT_EQ(get_stat("l2_exits_nested"), 0);
	TEST_ASSERT_EQ(get_stat("exit_nested_entry"), NR_CPUID + 1);
	TEST_ASSERT_EQ(get_stat("exit_io"), 3);

	/* The host's interrupts and faults come at will, but the #UD is certain. */
	TEST_ASSERT(get_stat("l2_exits_interrupt"), "Missed the #UD");
	by_chance = get_stat("l2_exits_interrupt") + get_stat("l2_exits_memory");
	TEST_ASSERT_EQ(get_stat("l2_exits"), NR_CPUID + 2 + by_chance);
	destroy();
}

static int open_samples(void)
{
	char path[PATH_MAX];

	sprintf(path, KVM_DEBUGFS "/%d-%d/vcpu0/kvmeter_samples", getpid(), vm->fd);
	return open(path, O_RDWR);
}

/* It takes root and debugfs, and a kernel that is not in lockdown. */
static bool can_sample(void)
{
	int fd;

	create(guest_sampled);
	fd = open_samples();
	destroy();
	return fd >= 0 && !close(fd);
}

static int start_sampling(int period)
{
	int fd = open_samples();

	TEST_ASSERT(fd >= 0, "Can't open the samples");
	TEST_ASSERT(dprintf(fd, "period=%d task=8 name=5", period) > 0, "Can't set the period");
	return fd;
}

/* Empty the buffer, and keep the samples of one reason at the start of @samples. */
static int read_samples(int fd, const char *reason)
{
	ssize_t size = read(fd, samples, sizeof(samples));
	int i, kept = 0;

	TEST_ASSERT(size >= 0, "Can't read the samples");
	for (i = 0; i < size / sizeof(*samples); i++) {
		if (!strcmp(samples[i].reason, reason))
			samples[kept++] = samples[i];
	}
	return kept;
}

static void assert_stack_sampled(int fd, uint64_t rsp, size_t size)
{
	struct kvm_sregs sregs;

	sampled_rsp = rsp;
	sync_global_to_guest(vm, sampled_rsp);
	run();
	vcpu_sregs_get(vcpu, &sregs);

	TEST_ASSERT_EQ(read_samples(fd, "cpuid"), NR_CPUID);
	TEST_ASSERT(!memcmp((void *)samples->rip, "\x0f\xa2", CPUID_LENGTH), "RIP is not at CPUID");
	TEST_ASSERT_EQ(samples->rsp, rsp);
	TEST_ASSERT_EQ(samples->cr3, sregs.cr3);
	TEST_ASSERT_EQ(samples->cpl, 0);
	TEST_ASSERT_EQ(samples->flags, 0);
	TEST_ASSERT_EQ(samples->stack_size, size);
	TEST_ASSERT(!memcmp(samples->stack, (void *)rsp, size), "The stack differs");
	TEST_ASSERT_EQ(strcmp(samples->task_name, TASK_NAME), 0);
}

static void test_sample_contents(void)
{
	const uint64_t device = 0xc0000000;
	int fd, i;

	create(guest_sampled);
	for (i = 0; i < sizeof(sampled_stack); i++) {
		sampled_stack[i] = i % 251;
		sync_global_to_guest(vm, sampled_stack[i]);
	}
	virt_map(vm, device, device, 1);
	fd = start_sampling(1);

	assert_stack_sampled(fd, (uint64_t)&sampled_stack[PAGE_SIZE - 13], sizeof(samples->stack));
	assert_stack_sampled(fd, device, 0);
	assert_stack_sampled(fd, -1, 0);
	close(fd);
	destroy();
}

static void test_sample_intervals(void)
{
	const int period = 4, rounds = 400;
	int fd, i, seen = 0;

	create(guest_sampled);
	fd = start_sampling(period);
	for (i = 0; i < rounds; i++) {
		run();
		seen += read_samples(fd, "cpuid");
	}
	/* A tenth is five standard deviations. */
	TEST_ASSERT(abs(seen * period - rounds * NR_CPUID) < rounds * NR_CPUID / 10,
		    "Sampled %d of %d CPUIDs", seen, rounds * NR_CPUID);
	close(fd);
	destroy();
}

static void test_samples_file(void)
{
	int fd;

	create(guest_sampled);
	fd = start_sampling(1);
	TEST_ASSERT(open_samples() == -1 && errno == EBUSY, "Opened it twice");
	TEST_ASSERT(dprintf(fd, "period=0 task=0 name=0") < 0, "Set a period of 0");
	TEST_ASSERT(read(fd, samples, 1) == -1 && errno == EINVAL, "Read part of a sample");

	while (get_stat("exits") <= NR_BUFFERED)
		run();
	read_samples(fd, "cpuid");
	TEST_ASSERT_EQ(samples->lost, get_stat("exits") - NR_BUFFERED);

	/* The file may outlive its VM. */
	destroy();
	TEST_ASSERT(read(fd, samples, sizeof(samples)) == -1, "Read from a dead VM");
	close(fd);
}

static void test_l2_samples(void)
{
	int fd;

	create_nested();
	fd = start_sampling(1);
	run();
	TEST_ASSERT_EQ(read_samples(fd, "io"), 1);
	TEST_ASSERT_EQ(samples->flags, KVMETER_SAMPLE_L2);
	TEST_ASSERT_EQ(samples->stack_size, 0);
	close(fd);
	destroy();
}

#define RUN_IF(condition, test)						\
do {									\
	if (condition) {						\
		test();							\
		ksft_test_result_pass("%s\n", #test);			\
	} else {							\
		ksft_test_result_skip("%s needs %s\n", #test, #condition); \
	}								\
} while (0)

int main(void)
{
	bool tdp, nested, sampling;

	TEST_REQUIRE(kvm_has_cap(KVMETER_TRAPS));
	TEST_REQUIRE(kvm_cpu_has(X86_FEATURE_PCID));
	TEST_REQUIRE(kvm_cpu_has(X86_FEATURE_INVPCID));
	tdp = kvm_is_tdp_enabled();
	nested = kvm_cpu_has(X86_FEATURE_VMX) || kvm_cpu_has(X86_FEATURE_SVM);
	sampling = can_sample();

	ksft_print_header();
	ksft_set_plan(16);
	RUN_IF(true, test_descriptors_tile);
	RUN_IF(true, test_bad_attributes);
	RUN_IF(true, test_reasons_sum_to_exits);
	RUN_IF(true, test_switch);
	RUN_IF(true, test_timing);
	RUN_IF(!geteuid(), test_wakeup_wait_is_not_halt);
	RUN_IF(true, test_cr3_is_fresh_when_trap_is_set);
	RUN_IF(true, test_noncanonical_descriptor_faults);
	RUN_IF(tdp, test_budget);
	RUN_IF(tdp, test_invalidations_flush);
	RUN_IF(tdp && nested, test_l2_is_never_trapped);
	RUN_IF(tdp && nested, test_l2_exits);
	RUN_IF(sampling, test_sample_contents);
	RUN_IF(sampling, test_sample_intervals);
	RUN_IF(sampling, test_samples_file);
	RUN_IF(sampling && nested, test_l2_samples);
	ksft_finished();
}
