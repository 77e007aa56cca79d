"""What each PTX instruction must give: (code, inputs, result), from the PTX manual's definitions.

The code runs in each lane of a warp. It finds its inputs as `a`, `b` and `c` and leaves its result
in `d`, each in three widths (`a16`, `a32`, `a64`), or else in the predicate `p`. `q` is a spare
predicate and `t32` and `t64` spare registers; `own` points at 16 zeroed bytes of global memory.
A list gives a value for each lane.
"""

from math import inf, nan

import numpy as np


def f16(value):
    return int(np.float16(value).view(np.uint16))


def f32(value):
    return int(np.float32(value).view(np.uint32))


def f64(value):
    return int(np.float64(value).view(np.uint64))


LANES = list(range(32))
TINY = 2.0**-30  # lost when it is added to a float32 near 1
ULP = 2.0**-23
SUBNORMAL = f32(2.0**-140)

INTEGER = [
    ("add.s32 d32, a32, b32", (2**31 - 1, 1), -(2**31)),
    ("sub.s64 d64, a64, b64", (3, 5), -2),
    ("add.cc.u32 t32, a32, b32; addc.u32 d32, c32, 0", (-1, 1, 7), 8),
    ("add.cc.s64 t64, a64, b64; addc.cc.s64 t64, a64, 0; addc.s64 d64, 4, 0", (-1, 1), 5),
    ("sub.cc.u32 t32, a32, b32; subc.u32 d32, c32, 0", (0, 1, 7), 6),
    ("mul.lo.s16 d16, a16, b16", (-300, 300), -90000),
    ("mul.lo.s64 d64, a64, b64", (-(2**40), 3), -3 * 2**40),
    ("mul.hi.s32 d32, a32, b32", (-(2**20), 2**20), -256),
    ("mul.hi.u64 d64, a64, b64", (-1, -1), -2),
    ("mul.wide.s32 d64, a32, b32", (-(2**20), 2**20), -(2**40)),
    ("mul.wide.s32 d64, a32, b32", (3, -5), -15),
    ("mul.wide.u32 d64, a32, b32", (-1, 2), 2**33 - 2),
    ("mad.lo.s32 d32, a32, b32, c32", (-3, 4, 5), -7),
    ("mad.wide.u32 d64, a32, b32, c64", (2**31, 4, 2**40), 2**33 + 2**40),
    ("mad.lo.cc.u32 t32, a32, b32, c32; madc.hi.u32 d32, a32, b32, 0", (-1, 2, 2), 2),
    ("mad.lo.cc.u32 c32, a32, b32, c32; addc.u32 d32, 0, 0", (-1, 1, 1), 1),
    ("div.s32 d32, a32, b32", (-7, 2), -3),
    ("div.s64 d64, a64, b64", (-(2**63), -1), -(2**63)),
    ("div.u32 d32, a32, b32", (-2, -1), 0),
    ("div.u32 d32, a32, b32", (5, 0), -1),
    ("rem.s32 d32, a32, b32", (-7, 2), -1),
    ("rem.s64 d64, a64, b64", (-(2**63), -1), 0),
    ("neg.s32 d32, a32", (5,), -5),
    ("abs.s16 d16, a16", (-5,), 5),
    ("min.s32 d32, a32, b32", (-1, 1), -1),
    ("min.u32 d32, a32, b32", (-1, 1), 1),
    ("max.s64 d64, a64, b64", (-1, 1), 1),
]

BITS = [
    ("and.b32 d32, a32, b32", (12, 10), 8),
    ("or.b64 d64, a64, b64", (12, 10), 14),
    ("xor.b16 d16, a16, b16", (12, 10), 6),
    ("not.b32 d32, a32", (5,), -6),
    ("setp.eq.s32 q, a32, 1; not.pred p, q", (1,), False),
    ("shl.b32 d32, a32, b32", (3, 31), 2**31),
    ("shl.b32 d32, a32, b32", (3, 32), 0),
    ("shl.b16 d16, a16, b32", (3, 2**16), 0),
    ("shr.s32 d32, a32, b32", (-8, 1), -4),
    ("shr.s64 d64, a64, b32", (-8, 99), -1),
    ("shr.u32 d32, a32, b32", (-8, 28), 15),
    ("shr.u64 d64, a64, b32", (-8, 64), 0),
    ("shf.l.wrap.b32 d32, a32, b32, c32", (0xAB000000, 0x12, 40), 0x12AB),
    ("shf.r.clamp.b32 d32, a32, b32, c32", (0xAB, 0x12, 40), 0x12),
    ("popc.b64 d32, a64", (-2,), 63),
    ("clz.b32 d32, a32", (256,), 23),
    ("clz.b64 d32, a64", (0,), 64),
    ("brev.b32 d32, a32", (6,), 0x60000000),
    ("bfe.u32 d32, a32, b32, c32", (0xABCD, 4, 8), 0xBC),
    ("bfe.s32 d32, a32, b32, c32", (0xABCD, 4, 8), 0xBC - 256),
    ("bfi.b32 d32, a32, b32, 4, c32", (0xF12, 0xABCD, 8), 0xA12D),
    ("prmt.b32 d32, a32, b32, c32", (0x33221180, 0x77665544, 0x8174), 0xFF117744),
]

FLOAT = [
    ("add.f32 d32, a32, b32", (f32(1), f32(TINY)), f32(1)),
    ("add.rp.f32 d32, a32, b32", (f32(1), f32(TINY)), f32(1 + ULP)),
    ("add.rm.f32 d32, a32, b32", (f32(-1), f32(-TINY)), f32(-1 - ULP)),
    ("add.rz.f64 d64, a64, b64", (f64(1), f64(-(TINY**2))), f64(1 - 2.0**-53)),
    ("add.sat.f32 d32, a32, b32", (f32(1), f32(2)), f32(1)),
    ("add.ftz.f32 d32, a32, b32", (SUBNORMAL, SUBNORMAL), 0),
    ("add.f16 d16, a16, b16", (f16(2048), f16(3)), f16(2052)),
    ("sub.f64 d64, a64, b64", (f64(1), f64(2.5)), f64(-1.5)),
    ("mul.f32 d32, a32, 0f40400000", (f32(-0.5),), f32(-1.5)),
    ("mul.ftz.f32 d32, a32, a32", (f32(2.0**-70),), 0),
    ("div.rn.f32 d32, a32, b32", (f32(1), f32(3)), f32(1 / 3)),
    ("div.full.f32 d32, a32, b32", (f32(1), f32(-0.0)), f32(-inf)),
    ("fma.rn.f32 d32, a32, b32, c32", (f32(1 + ULP), f32(1 - ULP), f32(-1)), f32(-(ULP**2))),
    ("fma.rn.f64 d64, a64, b64, c64", (f64(1 + TINY), f64(1 - TINY), f64(-1)), f64(-(TINY**2))),
    ("fma.rm.f32 d32, a32, b32, a32", (f32(1), f32(-TINY)), f32(1 - ULP / 2)),
    ("fma.rn.bf16 d16, a16, a16, a16", (f32(3) >> 16,), f32(12) >> 16),
    ("neg.f32 d32, a32", (f32(0),), f32(-0.0)),
    ("abs.f64 d64, a64", (f64(-2),), f64(2)),
    ("min.f32 d32, a32, b32", (f32(nan), f32(2)), f32(2)),
    ("min.f32 d32, a32, b32", (f32(0), f32(-0.0)), f32(-0.0)),
    ("max.f64 d64, a64, b64", (f64(2), f64(nan)), f64(2)),
    ("max.f64 d64, a64, b64", (f64(-0.0), f64(0)), f64(0)),
    ("copysign.f32 d32, a32, b32", (f32(-1), f32(2)), f32(-2)),
    ("rcp.rn.f64 d64, a64", (f64(3),), f64(1 / 3)),
    ("sqrt.rn.f32 d32, a32", (f32(2),), f32(2**0.5)),
    ("rsqrt.approx.f32 d32, a32", (f32(16),), f32(0.25)),
    ("ex2.approx.f32 d32, a32", (f32(-3),), f32(0.125)),
    ("lg2.approx.f32 d32, a32", (f32(32),), f32(5)),
    ("sin.approx.f32 d32, a32", (f32(1),), f32(np.sin(1))),
    ("cos.approx.f32 d32, a32", (f32(1),), f32(np.cos(1))),
    ("tanh.approx.f32 d32, a32", (f32(1),), f32(np.tanh(1))),
]

# The lanes compare 1 with 0, 1, 2 and NaN in turn.
OTHERS = [f32(value) for value in (0, 1, 2, nan)] * 8
TRUTH_TABLES = {
    "eq": "0100",
    "ne": "1010",
    "lt": "0010",
    "le": "0110",
    "gt": "1000",
    "ge": "1100",
    "equ": "0101",
    "neu": "1011",
    "ltu": "0011",
    "leu": "0111",
    "gtu": "1001",
    "geu": "1101",
    "nan": "0001",
    "num": "1110",
}
COMPARISON = [
    *(
        (f"setp.{name}.f32 p, a32, b32", (f32(1), OTHERS), [*map(int, table)] * 8)
        for name, table in TRUTH_TABLES.items()
    ),
    ("setp.lt.s32 p, a32, b32", (-1, 1), True),
    ("setp.lt.u32 p, a32, b32", (-1, 1), False),
    ("setp.ne.s32 q, c32, 0; selp.b64 d64, a64, b64, q", (5, 6, [0, 1] * 16), [6, 5] * 16),
]

CONVERSION = [
    ("cvt.s64.s32 d64, a32", (-5,), -5),
    ("cvt.u64.u32 d64, a32", (-5,), 2**32 - 5),
    ("cvt.s32.s8 d32, a32", (0x180,), -128),
    ("cvt.u16.u32 d16, a32", (0x12345,), 0x2345),
    ("cvt.rn.f32.s64 d32, a64", (2**62 + 2**38 + 1,), f32(2**62 + 2**39)),
    ("cvt.rz.f32.u32 d32, a32", (-1,), f32(2**32 - 256)),
    ("cvt.rn.f32.f64 d32, a64", (f64(0.1),), f32(0.1)),
    ("cvt.f64.f32 d64, a32", (SUBNORMAL,), f64(2.0**-140)),
    ("cvt.sat.f32.f32 d32, a32", (f32(nan),), f32(0)),
    ("cvt.rni.f32.f32 d32, a32", (f32(2.5),), f32(2)),
    ("cvt.rmi.f64.f64 d64, a64", (f64(-2.5),), f64(-3)),
    ("cvt.rpi.s32.f32 d32, a32", (f32(2.5),), 3),
    ("cvt.rzi.s32.f32 d32, a32", (f32(-2.5),), -2),
    ("cvt.rzi.s32.f32 d32, a32", (f32(1e20),), 2**31 - 1),
    ("cvt.rzi.u64.f64 d64, a64", (f64(-4),), 0),
    ("cvt.rzi.u64.f64 d64, a64", (f64(1e30),), -1),
    ("cvt.rzi.s32.f32 d32, a32", (f32(nan),), 0),
    ("cvt.rzi.s64.f32 d64, a32", (f32(nan),), -(2**63)),
    ("cvt.rn.f16.f32 d16, a32", (f32(65520),), f16(inf)),
    ("cvt.rz.f16.f32 d16, a32", (f32(1e9),), f16(65504)),
    ("cvt.rn.f16.f64 d16, a64", (f64(1 + 2.0**-11 + TINY),), f16(1 + 2.0**-10)),
    ("cvt.f32.f16 d32, a16", (1,), f32(2.0**-24)),
    ("cvt.rn.bf16.f32 d16, a32", (0x3F818000,), 0x3F82),
    ("cvt.rz.bf16.f32 d16, a32", (0x3F81FFFF,), 0x3F81),
    ("cvt.f32.bf16 d32, a16", (0xC0A0,), f32(-5)),
    ("mov.b32 d32, -7", (), -7),
    ("mov.pred p, -1", (), True),
    ("mov.b64 d64, {a32, b32}", (1, 2), 2**33 + 1),
    ("mov.b64 {_, d32}, a64", (2**33 + 1,), 2),
    ("mov.u32 d32, %laneid", (), LANES),
    ("mov.u32 d32, WARP_SZ", (), 32),
]

STORE = "st.global.u32 [own], a32"
LOAD = "ld.global.u32 d32, [own]"
SHARED = ".shared .align 4 .b8 row[128]; mov.u32 t32, row; mad.lo.s32 t32, a32, 4, t32"
SWAP = "st.shared.u32 [t32], a32; {}; xor.b32 t32, t32, 4; ld.shared.u32 d32, [t32]"
NEIGHBOURS = [lane ^ 1 for lane in LANES]
MEMORY = [
    ("st.global.u8 [own+1], a16; ld.global.s8 d32, [own+1]", (0x180,), -128),
    ("st.global.v2.u32 [own], {a32, b32}; ld.volatile.global.u64 d64, [own]", (1, 2), 2**33 + 1),
    ("st.u64 [own+8], a64; ld.global.nc.v4.u32 {t32, b32, c32, d32}, [own]", (2**33,), 2),
    ("add.s64 t64, own, 8; st.u32 [t64+-8], a32; " + LOAD, (9,), 9),
    (".local .b32 x; st.local.u32 [x], a32; cvta.local.u64 t64, x; ld.u32 d32, [t64]", (9,), 9),
    (
        f"{SHARED}; cvt.u64.u32 t64, t32; cvta.shared.u64 t64, t64; st.u32 [t64], a32;"
        " cvta.to.shared.u64 t64, t64; ld.shared.u32 d32, [t64]",
        (LANES,),
        LANES,
    ),
    (f"{STORE}; membar.gl; {LOAD}", (9,), 9),
    (f"{STORE}; fence.acq_rel.gpu; {LOAD}", (9,), 9),
    (f"{STORE}; atom.global.exch.b32 d32, [own], b32", (9, 4), 9),
    (f"{STORE}; red.global.add.f32 [own], b32; {LOAD}", (f32(1), f32(2)), f32(3)),
    *(
        (f"{STORE}; atom.global.{operation} t32, [own], b32; {LOAD}", (12, -6), result)
        for operation, result in {
            "add.s32": 6,
            "min.s32": -6,
            "max.u32": -6,
            "exch.b32": -6,
            "and.b32": 8,
            "or.b32": -2,
            "xor.b32": -10,
        }.items()
    ),
    (f"{STORE}; atom.cas.b32 t32, [own], b32, c32; {LOAD}", (1, [1, 2] * 16, 7), [7, 1] * 16),
]

EVEN = "and.b32 t32, a32, 1; setp.eq.s32 q, t32, 0"
CONTROL = [
    (f"{EVEN}; @!q mov.b32 d32, 5", (LANES,), [0, 5] * 16),
    ("again: add.s32 d32, d32, 3; setp.lt.s32 q, d32, a32; @q bra again", (10,), 12),
    (f"{SHARED}; " + SWAP.format("bar.sync 0"), (LANES,), NEIGHBOURS),
    (f"{SHARED}; " + SWAP.format("barrier.sync 0"), (LANES,), NEIGHBOURS),
    (f"{SHARED}; " + SWAP.format("bar.warp.sync -1"), (LANES,), NEIGHBOURS),
    ("shfl.sync.bfly.b32 d32, a32, 1, 31, -1", (LANES,), NEIGHBOURS),
    ("shfl.sync.down.b32 d32, a32, 2, 31, -1", (LANES,), [*LANES[2:], 30, 31]),
    ("shfl.sync.up.b32 d32, a32, 2, 0, -1", (LANES,), [0, 1, *LANES[:-2]]),
    ("shfl.sync.up.b32 t32|p, a32, 2, 0, -1", (LANES,), [lane >= 2 for lane in LANES]),
    ("shfl.sync.idx.b32 d32, a32, 3, 0x101f, -1", (LANES,), [3] * 16 + [19] * 16),
    (f"{EVEN}; vote.sync.ballot.b32 d32, q, -1", (LANES,), 0x55555555),
    (f"{EVEN}; vote.sync.any.pred p, q, -1", (LANES,), True),
    (f"{EVEN}; vote.sync.all.pred p, q, -1", (LANES,), False),
    (f"{EVEN}; vote.sync.all.pred p, q, -1", (2,), True),
]

CASES = INTEGER + BITS + FLOAT + COMPARISON + CONVERSION + MEMORY + CONTROL
