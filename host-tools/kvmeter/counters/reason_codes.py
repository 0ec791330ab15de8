# SPDX-License-Identifier: GPL-2.0-or-later
"""Intel's and AMD's exit codes and names, in the vendor-neutral terms of the patched KVM.

A reason here has no `exit_` prefix. It is a key of names.CLASS_OF; or a key of COARSE, where the
input cannot tell several apart; or, if it is newer than this table, its own number or name.
"""

import re
from enum import StrEnum


class Vendor(StrEnum):
    INTEL = "intel"
    AMD = "amd"


# One exit code each, which only the exit's details split into these reasons.
COARSE = {
    "cr_access": ("cr0_write", "cr3_read", "cr3_write", "cr4_write", "cr8_read", "cr8_write"),
    "exception_or_nmi": ("exception", "nmi", "page_fault"),
    "msr_access": ("msr_read", "msr_write"),
    "tdp_fault_or_misconfig": ("tdp_fault", "tdp_misconfig"),
}

# Each line has a reason, then its codes with the names that Linux and its tools have had for them.
_INTEL = """
    exception_or_nmi 0=EXCEPTION_NMI
    external_interrupt 1=EXTERNAL_INTERRUPT
    shutdown 2=TRIPLE_FAULT
    init_sipi 3=INIT_SIGNAL 4=SIPI_SIGNAL
    smi 6=OTHER_SMI
    interrupt_window 7=INTERRUPT_WINDOW,PENDING_INTERRUPT
    nmi_window 8=NMI_WINDOW
    task_switch 9=TASK_SWITCH
    cpuid 10=CPUID
    hlt 12=HLT
    invd 13=INVD
    invlpg 14=INVLPG
    rdpmc 15=RDPMC
    rdtsc 16=RDTSC 51=RDTSCP
    hypercall 18=VMCALL 77=TDCALL
    nested_entry 20=VMLAUNCH 24=VMRESUME
    nested_insn 19=VMCLEAR 21=VMPTRLD 22=VMPTRST 23=VMREAD 25=VMWRITE 26=VMOFF 27=VMON
    nested_insn 50=INVEPT 53=INVVPID 59=VMFUNC
    cr_access 28=CR_ACCESS
    dr_access 29=DR_ACCESS
    io 30=IO_INSTRUCTION
    msr_read 31=MSR_READ 84=MSR_READ_IMM
    msr_write 32=MSR_WRITE 85=MSR_WRITE_IMM
    entry_failed 33=INVALID_STATE 34=MSR_LOAD_FAIL 41=MCE_DURING_VMENTRY
    mwait 36=MWAIT_INSTRUCTION
    monitor_trap 37=MONITOR_TRAP_FLAG
    monitor 39=MONITOR_INSTRUCTION
    pause 40=PAUSE_INSTRUCTION
    tpr_threshold 43=TPR_BELOW_THRESHOLD
    apic_access 44=APIC_ACCESS
    apic_eoi 45=EOI_INDUCED
    descriptor_table 46=GDTR_IDTR 47=LDTR_TR
    tdp_fault 48=EPT_VIOLATION
    tdp_misconfig 49=EPT_MISCONFIG
    preemption_timer 52=PREEMPTION_TIMER
    wbinvd 54=WBINVD
    xsetbv 55=XSETBV
    apic_write 56=APIC_WRITE
    invpcid 58=INVPCID
    pml_full 62=PML_FULL
    bus_lock 74=BUS_LOCK
    notify 75=NOTIFY
    other 57=RDRAND 60=ENCLS 61=RDSEED 63=XSAVES 64=XRSTORS 67=UMWAIT 68=TPAUSE
    other 76=SEAMCALL
"""
_EXCEPTIONS = "DE DB - BP OF BR UD NM DF - TS NP SS GP PF - MF AC MC XF".split()  # noqa: SIM905
_AMD = f"""
    cr0_read 0x0=READ_CR0
    cr3_read 0x3=READ_CR3
    cr4_read 0x4=READ_CR4
    cr8_read 0x8=READ_CR8
    cr0_write 0x10=WRITE_CR0 0x65=CR0_SEL_WRITE 0x90=WRITE_CR0_TRAP,CR0_WRITE_TRAP
    cr3_write 0x13=WRITE_CR3
    cr4_write 0x14=WRITE_CR4 0x94=WRITE_CR4_TRAP,CR4_WRITE_TRAP
    cr8_write 0x18=WRITE_CR8 0x98=WRITE_CR8_TRAP,CR8_WRITE_TRAP
    dr_access {" ".join(f"{0x20 + n}=READ_DR{n} {0x30 + n}=WRITE_DR{n}" for n in range(8))}
    exception {" ".join(f"{0x40 + vector}=EXCP_BASE" for vector in range(32))}
    exception {" ".join(f"{0x40 + n}={e}_EXCP" for n, e in enumerate(_EXCEPTIONS) if e != "-")}
    page_fault 0x4e=PF_EXCP
    external_interrupt 0x60=INTERRUPT,INTR
    nmi 0x61=NMI
    smi 0x62=SMI
    init_sipi 0x63=INIT
    interrupt_window 0x64=VINTR
    descriptor_table 0x66=READ_IDTR,IDTR_READ 0x67=READ_GDTR,GDTR_READ 0x68=READ_LDTR,LDTR_READ
    descriptor_table 0x69=READ_RT,TR_READ 0x6a=WRITE_IDTR,IDTR_WRITE 0x6b=WRITE_GDTR,GDTR_WRITE
    descriptor_table 0x6c=WRITE_LDTR,LDTR_WRITE 0x6d=WRITE_RT,TR_WRITE
    rdtsc 0x6e=RDTSC 0x87=RDTSCP
    rdpmc 0x6f=RDPMC
    cpuid 0x72=CPUID
    rsm 0x73=RSM
    nmi_window 0x74=IRET
    invd 0x76=INVD
    pause 0x77=PAUSE
    hlt 0x78=HLT 0xa6=IDLE_HALT,IDLE_HLT
    invlpg 0x79=INVLPG
    io 0x7b=IO,IOIO
    msr_access 0x7c=MSR
    task_switch 0x7d=TASK_SWITCH
    shutdown 0x7f=SHUTDOWN
    nested_entry 0x80=VMRUN
    hypercall 0x81=HYPERCALL,VMMCALL
    nested_insn 0x7a=INVLPGA 0x82=VMLOAD 0x83=VMSAVE 0x84=STGI 0x85=CLGI 0x86=SKINIT
    wbinvd 0x89=WBINVD
    monitor 0x8a=MONITOR
    mwait 0x8b=MWAIT 0x8c=MWAIT_COND
    xsetbv 0x8d=XSETBV
    msr_write 0x8f=WRITE_EFER_TRAP,EFER_WRITE_TRAP
    invpcid 0xa2=INVPCID
    bus_lock 0xa5=BUSLOCK,BUS_LOCK
    tdp_fault_or_misconfig 0x400=NPF
    apic_write 0x401=AVIC_INCOMPLETE_IPI
    apic_access 0x402=AVIC_UNACCELERATED_ACCESS
    vmgexit 0x403=VMGEXIT
    entry_failed 0xffffffff=INVALID_GUEST_STATE
    other 0x2=READ_CR2 0x12=WRITE_CR2 0x70=PUSHF 0x71=POPF 0x75=SWINT 0x7e=FERR_FREEZE
    other 0x8e=RDPRU
    exception 0x88=ICEBP
"""


def _read_table(table: str) -> tuple[dict[int, str], dict[str, int]]:
    reasons: dict[int, str] = {}
    codes: dict[str, int] = {}
    for reason, *entries in map(str.split, table.strip().splitlines()):
        for entry in entries:
            code, names = entry.split("=")
            reasons[int(code, 0)] = reason
            for name in names.split(","):
                codes.setdefault(name, int(code, 0))
    return reasons, codes


_TABLES = {Vendor.INTEL: _read_table(_INTEL), Vendor.AMD: _read_table(_AMD)}
_INTEL_ENTRY_FAILED = 1 << 31
_RESERVED_BIT_FAULT = 1 << 3
# The APIC's registers whose writes AVIC completes before it exits, as APICv does for APIC_WRITE.
_AVIC_TRAPS = {0x20, 0xC0, 0xD0, 0xE0, 0xF0, 0x280, 0x300, *range(0x320, 0x390, 0x10), 0x3E0}
_APIC_OFFSET_MASK, _APIC_EOI = 0xFF0, 0xB0
_NMI_TYPE, _PAGE_FAULT_VECTOR = 2, 14
_NUMBER = re.compile(r"0X[0-9A-F]{1,16}|\d{1,20}", re.ASCII)


def reason_of_code(
    vendor: Vendor, code: int, info: int | None = None, interruption: int | None = None
) -> str:
    """`info` and `interruption` are the fields info1 and intr_info of the kvm_exit tracepoint."""
    if vendor is Vendor.INTEL:
        if code & _INTEL_ENTRY_FAILED:
            return "entry_failed"
        code &= 0xFFFF
    else:
        code &= 0xFFFFFFFF
    # Each vendor's manual numbers them in its own base.
    unknown = f"intel_{code}" if vendor is Vendor.INTEL else f"amd_{code:#x}"
    reason = _TABLES[vendor][0].get(code, unknown)
    if reason == "exception_or_nmi" and interruption is not None:
        if interruption >> 8 & 7 == _NMI_TYPE:
            return "nmi"
        return "page_fault" if interruption & 0xFF == _PAGE_FAULT_VECTOR else "exception"
    if info is None:
        return reason
    if reason == "cr_access":
        # The other kinds of access are MOV to CR, CLTS and LMSW.
        split = f"cr{info & 15}_{'read' if info >> 4 & 3 == 1 else 'write'}"
        return split if split in COARSE[reason] else "other"
    if reason == "msr_access":
        return "msr_write" if info else "msr_read"
    if reason == "tdp_fault_or_misconfig":
        return "tdp_misconfig" if info & _RESERVED_BIT_FAULT else "tdp_fault"
    if reason == "apic_access" and vendor is Vendor.AMD:
        register = info & _APIC_OFFSET_MASK
        if register == _APIC_EOI:
            return "apic_eoi"
        return "apic_write" if register in _AVIC_TRAPS else reason
    return reason


def _bare(name: str) -> str:
    words = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
    return re.sub(r"^(EXIT_REASON|SVM_EXIT|EXIT)_|^UNKNOWN_(?=\d)", "", words)


def vendors_of_name(name: str) -> set[Vendor]:
    """Who has an exit of this name: none, one, or both, as with HLT."""
    bare = _bare(name)
    return {vendor for vendor, (_, codes) in _TABLES.items() if bare in codes}


def reason_of_name(name: str, vendor: Vendor | None = None) -> str:
    """An exit as perf, kvm_stat or the tracepoint prints it: a name or a number, with any flags.

    Only a number needs `vendor`. Without it, the number is kept.
    """
    bare = _bare(name)
    if bare.endswith("FAILED_VMENTRY"):
        return "entry_failed"
    # The kernel prints the flags that it has no name for as a number after the reason.
    bare = re.sub(r"(?<=\w)_0X[0-9A-F]+$", "", bare)
    if _NUMBER.fullmatch(bare):
        code = int(bare, 16 if "X" in bare else 10)
        return reason_of_code(vendor, code) if vendor else f"code_{bare.lower()}"
    for reasons, codes in _TABLES.values():
        if bare in codes:
            return reasons[codes[bare]]
    return "vmgexit" if bare.startswith("VMGEXIT_") else bare.lower() or "unknown"
