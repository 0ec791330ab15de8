/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The little of BPF's and libbpf's interfaces that we use, so that the build needs no headers. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef long s64;
#define bool _Bool
#define NULL ((void *)0)

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* libbpf reads a map's properties from the types of its members. */
#define PROPERTY(name, value) int (*name)[value]
enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_MAPPABLE = 1 << 10 };

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static u64 (*const now_ns)(void) = (void *)5;
static u32 (*const cpu_number)(void) = (void *)8;
/* The process's id is in the upper half, and the thread's in the lower. */
static u64 (*const current_ids)(void) = (void *)14;
static long (*const probe_read)(void *to, u32 size, const void *from) = (void *)113;
/* Since Linux 6.2. It turns a read of any address into one load, whose fault is caught. */
extern void *bpf_rdonly_cast(const void *address, u32 type) SEC(".ksyms") __attribute__((weak));

/* CO-RE: as it loads the program, libbpf replaces each of these by what the kernel's BTF says. */
#define RELOCATED __attribute__((preserve_access_index))
#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)
#define TYPE_ID(type) __builtin_btf_type_id(*(type *)0, 1)
#define HAS_ENUMERATOR(type, name) __builtin_preserve_enum_value(*(type *)name, 0)
#define ENUMERATOR(type, name) __builtin_preserve_enum_value(*(type *)name, 1)
