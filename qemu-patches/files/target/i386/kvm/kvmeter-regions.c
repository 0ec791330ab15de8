/*
 * An I/O port with which a guest marks regions of its run
 *
 * The guest writes a name, a byte at a time, and then MARKER_BEGIN; later it
 * writes MARKER_END on the same vCPU.  The write is handled on that vCPU's
 * thread, so its statistics stand still while they are read.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include "qapi/error.h"
#include "qobject/json-writer.h"
#include "qobject/qdict.h"
#include "qobject/qstring.h"
#include "hw/isa/isa.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "monitor/qmp-helpers.h"
#include "system/kvm.h"
#include "kvmeter.h"
#include "kvmeter-compat.h"
#include "kvmeter-cpuid.h"
#include "kvmeter-stats.h"

#define MARKER_BEGIN        0x01
#define MARKER_END          0x02
#define MARKER_SIGNATURE    'K'

/* With max-regions, these bound what a guest can make us allocate */
#define MAX_NAME    63
#define MAX_DEPTH   8

typedef struct Region {
    char *name;
    int vcpu;
    uint64_t epoch;
    uint64_t passes;
    /* By vCPU index; NULL for one that is not there.  Sums, once complete. */
    uint64_t **values;
} Region;

typedef struct MarkerVcpu {
    char name[MAX_NAME];
    size_t name_length;
    /* Regions that have begun; NULL for one that there was no room for */
    Region *open[MAX_DEPTH];
    uint64_t depth;
    uint64_t marker_exits;
    uint64_t l2_marker_exits;
} MarkerVcpu;

#define TYPE_KVMETER_MARKER "x-kvmeter-marker"
OBJECT_DECLARE_SIMPLE_TYPE(KvmeterMarker, KVMETER_MARKER)

struct KvmeterMarker {
    ISADevice parent_obj;

    uint16_t iobase;
    uint32_t max_regions;

    MemoryRegion io;
    unsigned max_cpus;
    MarkerVcpu *vcpus;
    GPtrArray *complete;
    uint64_t open;
    uint64_t dropped;
};

/* Each access to the port adds one to these, and nothing to the others */
static const char *const marker_stats[] = {
    "exits", "exit_io", "io_exits", "fpu_reload", "host_state_reload", NULL
};

/* An access by a nested guest adds one to these as well */
static const char *const l2_marker_stats[] = {
    "l2_exits", "l2_exits_io", NULL
};

static void subtract(uint64_t *values, const char *const *names, uint64_t count)
{
    for (; *names; names++) {
        const KvmeterStat *stat = kvmeter_stats_find(*names);

        if (stat) {
            values[stat->first] -= count;
        }
    }
}

/* The statistics as they would be had the guest never touched the port */
static uint64_t *read_stats(KvmeterMarker *s, CPUState *cs)
{
    const MarkerVcpu *vcpu = &s->vcpus[cs->cpu_index];
    uint64_t *values = kvmeter_stats_read(cs);

    if (values) {
        subtract(values, marker_stats, vcpu->marker_exits);
        subtract(values, l2_marker_stats, vcpu->l2_marker_exits);
    }
    return values;
}

static void free_region(KvmeterMarker *s, Region *region)
{
    for (unsigned i = 0; i < s->max_cpus; i++) {
        g_free(region->values[i]);
    }
    g_free(region->values);
    g_free(region->name);
    g_free(region);
}

static Region *new_region(KvmeterMarker *s, const char *name, size_t length)
{
    Region *region = g_new0(Region, 1);

    region->name = g_utf8_make_valid(name, length);
    region->vcpu = current_cpu->cpu_index;
    region->epoch = kvmeter_epoch();
    region->values = g_new0(uint64_t *, s->max_cpus);
    return region;
}

static void begin_region(KvmeterMarker *s, MarkerVcpu *vcpu)
{
    CPUState *cs;

    if (vcpu->depth < MAX_DEPTH && s->open < s->max_regions) {
        Region *region = new_region(s, vcpu->name, vcpu->name_length);

        CPU_FOREACH(cs) {
            region->values[cs->cpu_index] = read_stats(s, cs);
        }
        vcpu->open[vcpu->depth] = region;
        s->open++;
    }
    vcpu->depth++;
    vcpu->name_length = 0;
}

static Region *pop_region(KvmeterMarker *s, MarkerVcpu *vcpu)
{
    Region *region = NULL;

    if (vcpu->depth && --vcpu->depth < MAX_DEPTH) {
        region = g_steal_pointer(&vcpu->open[vcpu->depth]);
        s->open -= !!region;
    }
    return region;
}

static Region *find_total(KvmeterMarker *s, const Region *pass)
{
    Region *total;

    for (unsigned i = 0; i < s->complete->len; i++) {
        total = g_ptr_array_index(s->complete, i);
        if (total->vcpu == pass->vcpu && total->epoch == pass->epoch &&
            g_str_equal(total->name, pass->name)) {
            return total;
        }
    }
    if (s->complete->len >= s->max_regions) {
        return NULL;
    }
    total = new_region(s, pass->name, strlen(pass->name));
    g_ptr_array_add(s->complete, total);
    return total;
}

static bool is_summed(const KvmeterStat *stat)
{
    uint32_t type = stat->flags & KVM_STATS_TYPE_MASK;

    return type != KVM_STATS_TYPE_INSTANT && type != KVM_STATS_TYPE_PEAK;
}

/* Passes of which only some were observed add up to a partial count */
static void note_change(uint64_t *sums, const KvmeterStat *flag)
{
    g_autofree char *name = g_strconcat(flag->name, "_changes", NULL);
    const KvmeterStat *changes = kvmeter_stats_find(name);

    if (changes) {
        sums[changes->first]++;
    }
}

static void add_pass(uint64_t **sums, const uint64_t *begin,
                     const uint64_t *end)
{
    const KvmeterLayout *layout = kvmeter_stats_layout();
    bool first = !*sums;

    if (first) {
        *sums = g_new0(uint64_t, layout->nr_values);
    }
    for (size_t n = 0; n < layout->nr_stats; n++) {
        const KvmeterStat *stat = &layout->stats[n];

        for (size_t i = stat->first; i < stat->first + stat->size; i++) {
            if (is_summed(stat)) {
                /* Root can zero a counter through debugfs */
                (*sums)[i] += MAX((int64_t)(end[i] - begin[i]), 0);
            } else {
                if (!first && (*sums)[i] != begin[i]) {
                    note_change(*sums, stat);
                }
                (*sums)[i] = end[i];
            }
        }
    }
}

static void end_region(KvmeterMarker *s, MarkerVcpu *vcpu)
{
    Region *pass = pop_region(s, vcpu);
    Region *total = pass ? find_total(s, pass) : NULL;
    CPUState *cs;

    if (total) {
        total->passes++;
        CPU_FOREACH(cs) {
            g_autofree uint64_t *end = read_stats(s, cs);
            uint64_t *begin = pass->values[cs->cpu_index];

            if (begin && end) {
                add_pass(&total->values[cs->cpu_index], begin, end);
            }
        }
    } else {
        s->dropped++;
    }
    if (pass) {
        free_region(s, pass);
    }
    vcpu->name_length = 0;
}

/* NULL if the access is not a vCPU's, but e.g. the monitor's */
static MarkerVcpu *take_exit(KvmeterMarker *s)
{
    if (!current_cpu) {
        return NULL;
    }
    kvmeter_leave_exit_untimed(current_cpu);
    s->vcpus[current_cpu->cpu_index].marker_exits++;
    if (current_cpu->kvm_run->flags & KVM_RUN_X86_GUEST_MODE) {
        s->vcpus[current_cpu->cpu_index].l2_marker_exits++;
    }
    return &s->vcpus[current_cpu->cpu_index];
}

static uint64_t marker_read(void *opaque, hwaddr addr, unsigned size)
{
    take_exit(opaque);
    return MARKER_SIGNATURE;
}

static void marker_write(void *opaque, hwaddr addr, uint64_t val, unsigned size)
{
    MarkerVcpu *vcpu = take_exit(opaque);

    if (!vcpu) {
        return;
    }
    if (val == MARKER_BEGIN) {
        begin_region(opaque, vcpu);
    } else if (val == MARKER_END) {
        end_region(opaque, vcpu);
    } else if (!g_ascii_iscntrl(val) && vcpu->name_length < MAX_NAME) {
        vcpu->name[vcpu->name_length++] = val;
    }
}

static const MemoryRegionOps marker_ops = {
    .read = marker_read,
    .write = marker_write,
    .impl.max_access_size = 1,
    .endianness = DEVICE_LITTLE_ENDIAN,
};

static KvmeterMarker *find_marker(void)
{
    return KVMETER_MARKER(object_resolve_path_type("", TYPE_KVMETER_MARKER,
                                                   NULL));
}

static KvmeterMarker *require_marker(Error **errp)
{
    KvmeterMarker *s = find_marker();

    if (!s) {
        error_setg(errp, "regions need -device " TYPE_KVMETER_MARKER);
    }
    return s;
}

static bool is_boolean(const KvmeterStat *stat)
{
    return (stat->flags & KVM_STATS_UNIT_MASK) == KVM_STATS_UNIT_BOOLEAN;
}

static void write_stat(JSONWriter *json, const KvmeterStat *stat,
                       const uint64_t *values)
{
    json_writer_start_object(json, NULL);
    json_writer_str(json, "name", stat->name);
    if (is_boolean(stat)) {
        json_writer_bool(json, "value", values[stat->first]);
    } else if (stat->size == 1) {
        json_writer_uint64(json, "value", values[stat->first]);
    } else {
        json_writer_start_array(json, "value");
        for (size_t i = 0; i < stat->size; i++) {
            json_writer_uint64(json, NULL, values[stat->first + i]);
        }
        json_writer_end_array(json);
    }
    json_writer_end_object(json);
}

static void write_region_vcpu(JSONWriter *json, const Region *region, int index)
{
    const KvmeterLayout *layout = kvmeter_stats_layout();

    json_writer_start_object(json, NULL);
    json_writer_int64(json, "index", index);
    json_writer_bool(json, "exact", index == region->vcpu);
    json_writer_start_array(json, "stats");
    for (size_t n = 0; n < layout->nr_stats; n++) {
        write_stat(json, &layout->stats[n], region->values[index]);
    }
    json_writer_end_array(json);
    json_writer_end_object(json);
}

static void write_region(JSONWriter *json, KvmeterMarker *s,
                         const Region *region)
{
    json_writer_start_object(json, NULL);
    json_writer_str(json, "name", region->name);
    json_writer_int64(json, "vcpu", region->vcpu);
    json_writer_uint64(json, "epoch", region->epoch);
    json_writer_uint64(json, "passes", region->passes);
    json_writer_start_array(json, "vcpus");
    for (unsigned i = 0; i < s->max_cpus; i++) {
        if (region->values[i]) {
            write_region_vcpu(json, region, i);
        }
    }
    json_writer_end_array(json);
    json_writer_end_object(json);
}

/*
 * Write a KvmeterRegions as text.  The generated code would make a QDict of
 * 4 KiB for each statistic, which is nearly 1 MiB for each vCPU in each region.
 * And it is the guest that decides how many regions there are.
 */
void qmp_x_query_kvmeter_regions(QDict *args, QObject **ret, Error **errp)
{
    KvmeterMarker *s;
    JSONWriter *json;

    if (qdict_size(args)) {
        error_setg(errp, "Parameter '%s' is unexpected",
                   qdict_entry_key(qdict_first(args)));
        return;
    }
    s = require_marker(errp);
    if (!s) {
        return;
    }

    json = json_writer_new(false);
    json_writer_start_object(json, NULL);
    json_writer_start_array(json, "regions");
    for (unsigned i = 0; i < s->complete->len; i++) {
        write_region(json, s, g_ptr_array_index(s->complete, i));
    }
    json_writer_end_array(json);
    json_writer_uint64(json, "open", s->open);
    json_writer_uint64(json, "dropped", s->dropped);
    json_writer_end_object(json);
    *ret = QOBJECT(qstring_from_json_text(json_writer_get_and_free(json)));
}

static void print_region_vcpu(Monitor *mon, const Region *region, int index)
{
    const KvmeterLayout *layout = kvmeter_stats_layout();

    monitor_printf(mon, "  vCPU %d (%s):\n", index,
                   index == region->vcpu ? "exact" : "approximate");
    for (size_t n = 0; n < layout->nr_stats; n++) {
        const KvmeterStat *stat = &layout->stats[n];
        uint64_t value = region->values[index][stat->first];

        if (is_boolean(stat)) {
            monitor_printf(mon, "    %s: %s\n", stat->name,
                           value ? "yes" : "no");
        } else if (stat->size == 1 && value) {
            monitor_printf(mon, "    %s: %" PRIu64 "\n", stat->name, value);
        }
    }
}

void hmp_info_kvmeter_regions(Monitor *mon, const QDict *qdict)
{
    Error *err = NULL;
    KvmeterMarker *s = require_marker(&err);

    if (hmp_handle_error(mon, err)) {
        return;
    }

    for (unsigned n = 0; n < s->complete->len; n++) {
        const Region *region = g_ptr_array_index(s->complete, n);
        g_autofree char *name = g_strescape(region->name, NULL);

        monitor_printf(mon, "region \"%s\", passes: %" PRIu64 "\n", name,
                       region->passes);
        for (unsigned i = 0; i < s->max_cpus; i++) {
            if (region->values[i]) {
                print_region_vcpu(mon, region, i);
            }
        }
    }
    monitor_printf(mon, "open: %" PRIu64 ", dropped: %" PRIu64 "\n",
                   s->open, s->dropped);
}

static void marker_reset(DeviceState *dev)
{
    KvmeterMarker *s = KVMETER_MARKER(dev);

    for (unsigned i = 0; i < s->max_cpus; i++) {
        MarkerVcpu *vcpu = &s->vcpus[i];

        s->dropped += vcpu->depth;
        vcpu->depth = MIN(vcpu->depth, MAX_DEPTH);
        vcpu->name_length = 0;
        while (vcpu->depth) {
            Region *region = pop_region(s, vcpu);

            if (region) {
                free_region(s, region);
            }
        }
    }
}

static void marker_realize(DeviceState *dev, Error **errp)
{
    KvmeterMarker *s = KVMETER_MARKER(dev);

    if (!kvm_enabled()) {
        error_setg(errp, TYPE_KVMETER_MARKER " needs KVM");
        return;
    }
    /* It is this one, unless there are several */
    if (!find_marker()) {
        error_setg(errp, "at most one " TYPE_KVMETER_MARKER " is permitted");
        return;
    }

    s->max_cpus = current_machine->smp.max_cpus;
    s->vcpus = g_new0(MarkerVcpu, s->max_cpus);
    s->complete = g_ptr_array_new();
    memory_region_init_io(&s->io, OBJECT(dev), &marker_ops, s,
                          TYPE_KVMETER_MARKER, 1);
    isa_register_ioport(ISA_DEVICE(dev), &s->io, s->iobase);
}

static const Property marker_properties[] = {
    DEFINE_PROP_UINT16("iobase", KvmeterMarker, iobase, 0x5e0),
    DEFINE_PROP_UINT32("max-regions", KvmeterMarker, max_regions, 64),
};

static void marker_class_init(ObjectClass *oc, KvmeterClassData *data)
{
    DeviceClass *dc = DEVICE_CLASS(oc);

    /* No vmstate: like KVM's statistics, regions stay behind on migration */
    dc->desc = "Port with which a guest marks regions for kvmeter";
    dc->realize = marker_realize;
    dc->hotpluggable = false;
    device_class_set_legacy_reset(dc, marker_reset);
    device_class_set_props(dc, marker_properties);
    set_bit(DEVICE_CATEGORY_MISC, dc->categories);
}

static const TypeInfo marker_types[] = {
    {
        .name = TYPE_KVMETER_MARKER,
        .parent = TYPE_ISA_DEVICE,
        .instance_size = sizeof(KvmeterMarker),
        .class_init = marker_class_init,
    },
};

DEFINE_TYPES(marker_types)
