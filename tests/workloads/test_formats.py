"""The formats that programs write: TunableOp, CUTLASS's two, and the profiler's trace."""

import json

import pytest
from workload_files import counts, event, problems, read

from autogemm import Problem
from autogemm.errors import InputError

TUNABLEOP = {
    "GemmTunableOp_Half_TN,tn_9216_1_3072_ld_3072_3072_9216,Default,inf": Problem(
        1, 9216, 3072, dtype="fp16"
    ),
    "GemmTunableOp_BFloat16_NT,nt_64_32_128": Problem(32, 64, 128, layout="crr"),
    "GemmTunableOp_tf32_TN,tn_64_32_128_ld_130_129_64": Problem(
        32, 64, 128, dtype="tf32", alignment=(4, 8, 16)
    ),
    "GemmAndBiasTunableOp_BFloat16_TN,tn_64_32_128_ld_128_128_64": Problem(32, 64, 128, epilogue="bias"),
    "GemmStridedBatchedTunableOp_float_NN,nn_64_32_128_B_12_ld_64_128_64,Gemm_Rocblas_-9,0.1": Problem(
        32, 64, 128, dtype="fp32", layout="rrr", batch=12
    ),
    "ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_Half_TN,tn_64_32_16_ld_16_16_64_rw_1_bias_Half": Problem(
        32, 64, 16, dtype="e5m2", b_dtype="e4m3", out_dtype="fp16", scaling="row", epilogue="bias"
    ),
}


@pytest.mark.parametrize("save", [str, str.upper, lambda text: "Run 4\n" + text.replace(",", ";")])
def test_tunableop(save):
    assert problems(save("\n".join(["Validator,PT_VERSION,2.9.1", *TUNABLEOP]))) == list(TUNABLEOP.values())


def test_tunableop_rows_that_cannot_be_served_or_read():
    lines = [
        "GemmTunableOp_float_TN,tn_8_8_8",
        "GemmTunableOp_c10::complex<float>_TN,tn_8_8_8",
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_8_8_8_ld_8_8_8_rw_0_bias_None",
    ]
    workload = read("\n".join(lines), defaults={"dtype": "tf32"})
    assert list(workload.counts) == [Problem(8, 8, 8, dtype="tf32")]
    assert list(workload.skipped) == [
        "dtype 'complex<float>' is not supported (line 2)",
        "dtype 'float8_e4m3fnuz' is not supported (line 3)",
    ]
    with pytest.raises(InputError, match="line 4: 'tn_8_8' is not a signature"):
        read("\n".join([*lines, "GemmTunableOp_float_TN,tn_8_8"]))


def test_cutlass_profile_counts_a_problem_once_however_many_kernels_ran_it():
    workload = read(
        "Problem,OperationKind,Operation,m,n,k,A,B,C,D,alpha,beta,batch_count,op_class\n"
        "1,gemm,one,32,64,128,f16:row,f16:column,void:row,f32:column,1,0,1,tensorop\n"
        "1,gemm,two,32,64,128,f16:row,f16:column,f32:column,f32:column,1,0,1,tensorop\n"
        "2,gemm,one,32,64,128,f32:column,f32:row,f32:row,f32:row,1,1,4,tensorop\n"
        "3,gemm,x_fastaccum,32,64,128,e4m3:row,e4m3:column,void:row,bf16:row,1,0,1,tensorop\n"
        "4,gemm,one,32,64,128,s4:row,s4:column,s32:row,s32:row,1,0,1,tensorop\n"
        "5,spgemm,one,32,64,128,f16:row,f16:column,f16:row,f16:row,1,0,1,tensorop\n"
    )
    assert dict(workload.counts) == {
        Problem(32, 64, 128, dtype="fp16", out_dtype="fp32", layout="rcc"): 1,
        Problem(32, 64, 128, dtype="tf32", layout="crr", batch=4, epilogue="residual"): 1,
        Problem(32, 64, 128, dtype="e4m3", fast_accum=True): 1,
    }
    assert sum(workload.skipped.values()) == 2


def test_an_old_cutlass_profile_has_no_d():
    text = "Problem,m,n,k,A,B,C\n1,32,64,128,s8:row,s8:column,s32:row\n"
    assert problems(text) == [Problem(32, 64, 128, dtype="int8")]


def test_cutlass_problem_list():
    half = {"m": 32, "n": 64, "k": 128, "dtype_a": "f16", "dtype_b": "f16", "dtype_d": "f16", "layout": "ttn"}
    fp8 = half | {"dtype_a": "e5m2", "dtype_b": "e4m3", "dtype_d": "bf16", "layout": "tnn"}
    assert problems([half | {"batch_count": 2, "beta": 0.5}, fp8]) == [
        Problem(32, 64, 128, dtype="fp16", layout="rrc", batch=2, epilogue="s0 * acc + s1 * full0"),
        Problem(64, 32, 128, dtype="e4m3", b_dtype="e5m2", fast_accum=True),
    ]
    with pytest.raises(InputError, match="line 11: layout is t or n"):
        read([half, half | {"layout": "rcr"}])


def test_a_trace_without_strides_says_which_layout_it_assumed():
    events = [event("linear", [[4, 16], [8, 16]]), *[event("mm", [[4, 16], [16, 8]])] * 3]
    assert counts({"traceEvents": events}) == counts(events) == {Problem(4, 8, 16): 3}
    workload = read({"traceEvents": events}, defaults={"layout": "rrr"})
    assert next(iter(workload.counts)).layout == "rrr"
    assert "the layout rrr is assumed" in workload.notes[0]


def test_calls_on_other_threads_are_not_taken_as_nested():
    events = [event("bmm", [[2, 4, 8], [2, 8, 8]], dur=9, tid=1), event("mm", [[4, 8], [8, 8]], ts=2, tid=2)]
    assert problems({"traceEvents": events}) == [Problem(4, 8, 8, batch=2), Problem(4, 8, 8)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"traceEvents": [event("mm", [])]},
            "1 skipped: no shapes were recorded; profile with record_shapes",
        ),
        ({"traceEvents": [event("mm", [[4, 8], [9, 8]])]}, "line 3: the arguments of aten::mm"),
        (json.dumps({"traceEvents": [event("mm", [[4, 8], [8, 8]])]})[:-20], "line 1: the JSON stops midway"),
        ('{"traceEvents": [' + "[" * 100_000, "nested too deeply"),
        ('{"hidden_size": 8,\n oops}', "line 2: bad JSON at column 2"),
        ({"name": "a package"}, "neither the traceEvents of a trace nor the model_type"),
    ],
    ids=range(6),
)
def test_bad_json(content, message):
    with pytest.raises(InputError, match=message):
        read(content)
