"""The simulator itself, on a few lines of PTX at a time."""

import numpy as np
import pytest
import torch

from .simulator import Hazard
from .simulator.driver import run
from .simulator.numbers import decode, encode
from .simulator.parser import parse

THREADS = 64
# %r0 is the thread's number, %r1 four times that, and %rd1 the address of its int32 in the tensor.
FRAME = """.visible .entry test(
    .param .u64 .ptr .global .align 1 test_param_0
)
{{
    .reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<9>; .reg .b64 %rd<4>;
    ld.param.b64 %rd0, [test_param_0];
    mov.u32 %r0, %tid.x; shl.b32 %r1, %r0, 2; mad.wide.u32 %rd1, %r0, 4, %rd0;
    {}
    ret;
}}"""
STORE = "st.global.b32 [%rd1], %r2;"
# Each thread passes its number to the thread 32 away, which is in the other warp.
PUT, TAKE = "st.shared.b32 [%r1], %r0;", "xor.b32 %r3, %r1, 128; ld.shared.b32 %r2, [%r3];"
BARRIER = "bar.sync 0;"
COPY = "cp.async.ca.shared.global [%r1], [%rd1], 4; cp.async.commit_group;"


def execute(body, tensor=None, programs=1):
    tensor = torch.arange(THREADS, dtype=torch.int32) if tensor is None else tensor
    run(parse(FRAME.format(body)), (programs, 1, 1), THREADS, 4 * THREADS, [tensor])
    return tensor.tolist()


@pytest.mark.parametrize("put", [PUT, COPY + "cp.async.wait_group 0;"])
def test_warps_exchange_values_across_a_barrier(put):
    assert execute(put + BARRIER + TAKE + STORE) == [i ^ 32 for i in range(THREADS)]


@pytest.mark.parametrize(
    "body, message",
    [
        (PUT + TAKE, "read after write in shared"),
        (PUT + BARRIER + TAKE + PUT, "write after read in shared"),
        (
            "ld.shared.b32 %r2, [0]; setp.eq.b32 %p1, %r0, 63; @%p1 st.shared.b32 [0], 1;",
            "after read",
        ),
        (PUT + "xor.b32 %r3, %r1, 128; st.shared.b32 [%r3], 0;", "write after write in shared"),
        ("st.shared.b32 [0], %r0;", "different values"),
        (COPY + BARRIER + TAKE, "still writing"),
        (COPY + "cp.async.wait_group 1;" + BARRIER + TAKE, "still writing"),
        (COPY + BARRIER + "cp.async.wait_group 0;" + TAKE, "read after write in shared"),
        (STORE + "ld.global.b32 %r2, [%rd0];", "read after write in global"),
        ("ld.shared.b32 %r2, [%r1+4];", "out of bounds in shared"),
        ("ld.shared.b32 %r2, [%r1+-4];", "out of bounds in shared"),
        ("ld.global.b32 %r2, [%rd1+4];", "out of bounds in global"),
        ("ld.global.b8 %rs1, [%rd1+-1];", "out of bounds in global"),
        ("st.global.b32 [%rd1+4294967296], 0;", "out of bounds in global"),
        ("ld.global.b32 %r2, [%rd3];", "out of bounds in global"),
        ("ld.global.v2.b32 {%r2, %r3}, [%rd1];", "misaligned"),
        ("setp.lt.u32 %p1, %r0, 32; @%p1 ret;" + BARRIER, "only some threads"),
    ],
)
def test_each_hazard_is_seen(body, message):
    with pytest.raises(Hazard, match=message):
        execute(body)


@pytest.mark.parametrize("writer, message", [(0, "read after write"), (1, "write after read")])
def test_no_barrier_orders_two_programs(writer, message):
    body = f"""mov.u32 %r3, %ctaid.x; setp.eq.b32 %p1, %r3, {writer};
        @!%p1 ld.global.b32 %r2, [%rd1]; {BARRIER} @%p1 {STORE}"""
    with pytest.raises(Hazard, match=f"{message} in global memory, by two programs"):
        execute(body, programs=2)


def test_the_gaps_of_a_strided_view_are_out_of_bounds():
    whole = torch.zeros(3 * THREADS, dtype=torch.int32)
    with pytest.raises(Hazard, match="out of bounds"):
        execute(STORE, whole[::2])
    execute("mov.b32 %r2, 1;" + STORE, whole[1 : THREADS + 1])
    assert whole.nonzero().flatten().tolist() == list(range(1, THREADS + 1))


def test_threads_that_loop_for_different_times_meet_at_the_barrier():
    body = f"""mov.b32 %r4, 0; mov.b32 %r5, 0;
        bra.uni LOOP;
        AFTER:
        st.shared.b32 [%r1], %r5; {BARRIER} {TAKE} {STORE} ret;
        LOOP:
        setp.gt.u32 %p1, %r4, %r0; @%p1 bra AFTER;
        add.s32 %r5, %r5, %r4; add.s32 %r4, %r4, 1; bra.uni LOOP;"""
    assert execute(body) == [sum(range((i ^ 32) + 1)) for i in range(THREADS)]


@pytest.mark.parametrize(
    "body, expected",
    [
        ("div.s32 %r2, -7, 2;", -3),
        ("rem.s32 %r2, -7, 2;", -1),
        ("mul.lo.s32 %r2, 0x21F0AAAD, 0x735A2D97;", 0x21F0AAAD * 0x735A2D97),
        ("mul.hi.s32 %r2, -1, 2;", -1),
        ("mul.hi.u32 %r2, -1, 2;", 1),
        ("shr.s32 %r2, -8, 40;", -1),
        ("shr.u32 %r2, -8, 32;", 0),
        ("shf.l.wrap.b32 %r2, 0xF0000000, 1, 36;", 0x1F),
        ("popc.b32 %r2, 0x80000F01;", 6),
        ("bfe.s32 %r2, 0xE0, 4, 4;", -2),
        ("bfi.b32 %r2, 0xAB, 0x1111, 4, 4;", 0x11B1),
        ("prmt.b32 %r2, 0x80030201, 0x07060504, 0xB740;", 0xFF070401),
        ("cvt.s32.s8 %r2, 0x1FE;", -2),
        ("cvt.rzi.s32.f32 %r2, 0fC0200000;", -2),
        ("cvt.rn.bf16x2.f32 %r2, 0f3F800000, 0f40000000;", 0x3F804000),
        ("cvt.rn.relu.bf16x2.f32 %r2, 0f7FC00000, 0fC0000000;", 0x7FC00000),
        ("set.gtu.u32.bf16x2 %r2, 0x7FC0BF80, 0;", 0xFFFF0000),
        ("cvt.rna.tf32.f32 %r2, 0f3F801000;", 0x3F802000),
        ("add.rn.bf16x2 %r2, 0x3F804000, 0x3F804000;", 0x40004080),
        ("max.f32 %r2, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("setp.ltu.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 0, %p1;", 1),
        ("setp.ne.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 0, %p1;", 0),
    ],
)
def test_arithmetic(body, expected):
    assert {value % 2**32 for value in execute(body + STORE)} == {expected % 2**32}


def test_bfloat16_rounds_as_pytorch_does():
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).half().float()
    values[:3] = torch.tensor([torch.nan, -torch.inf, 3.4e38])  # the others hold many ties
    rounded = decode(encode(values.numpy(), "bf16"), "bf16")
    np.testing.assert_array_equal(rounded, values.bfloat16().float().numpy())


@pytest.mark.parametrize("body", ["atom.global.add.f32 %r2, [%rd1], 0;", "add.rz.f32 %r2, 0, 0;"])
def test_an_unknown_instruction_is_never_skipped(body):
    with pytest.raises(NotImplementedError, match=body[:10]):
        execute(body)
