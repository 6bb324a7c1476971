"""The spellings of XLA's GPU backend, which a CPU never prints."""

from jaxopt_fuse._report import hlo

MODULE = """\
HloModule jit_f, input_output_alias={ {0}: (1, {}, may-alias) }, num_partitions=2

%fused (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %tanh = f32[8]{0} tanh(%p)
}

%scatter (p: f32[8]) -> f32[4] {
  %p = f32[8]{0} parameter(0)
  ROOT %rs = f32[4]{0} reduce-scatter(%p), dimensions={0}, to_apply=%fused
}

%body (t: (s32[], f32[8])) -> (s32[], f32[8]) {
  %t = (s32[], f32[8]{0}) parameter(0)
  %start = f32[8]{0} all-reduce-start(%t), to_apply=%fused
  %done = f32[8]{0} all-reduce-done(%start)
  %gemm = (f32[8]{0}, s8[64]{0}) custom-call(%done), custom_call_target="__cublas$gemm"
  ROOT %out = (s32[], f32[8]{0}) tuple(%t, %gemm)
}

%test (t: (s32[], f32[8])) -> pred[] {
  ROOT %c = pred[] constant(true)
}

ENTRY %main (a: f32[8], b: f32[8]) -> f32[4] {
  %a = f32[8]{0} parameter(0)
  %b = f32[8]{0} parameter(1)
  %f = f32[8]{0} fusion(%a), kind=kLoop, calls=%fused
  %w = (s32[], f32[8]{0}) while(%f), condition=%test, body=%body, \
backend_config={"known_trip_count":{"n":"7"}}
  %s = ((f32[8]{0}), f32[4]{0}) async-start(%w), calls=%scatter
  ROOT %d = f32[4]{0} async-done(%s)
}
"""


def test_loops_multiply_and_an_asynchronous_pair_is_one_collective():
    found = {k.opcode: (k.runs, k.in_loop, k.is_collective) for k in hlo.kernels(MODULE)}
    assert found == {
        "fusion": (1, False, False),
        "all-reduce-start": (7, True, True),
        "custom-call": (7, True, False),
        "reduce-scatter": (1, False, True),
    }


def test_reused_parameters():
    assert hlo.reused_parameters(MODULE) == [False, True]
