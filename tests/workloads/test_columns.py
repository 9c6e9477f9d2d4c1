"""Tables as other tools write them. What could change a problem is read or refused."""

import itertools

import pytest
from workload_files import problems, read

from autogemm import Problem
from autogemm.errors import InputError
from autogemm.problem.problem import KEYWORDS

UP = Problem(16, 96, 40)
TUNED = "Validator,PT_VERSION,2.16.0\nGemmTunableOp_BFloat16_TN,tn_96_16_40_ld_40_40_96,Default,0.01\n"
SIZES, FP8 = "tn_256_16_128_ld_128_128_256", "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN"


@pytest.mark.parametrize("order", list(map("".join, itertools.permutations("MNK"))))
@pytest.mark.parametrize(
    "form",
    [
        "| Layer | Shape ({x}) |\n|---|---|\n| up | {sizes} |\n",
        'name,"Shape [{commas}]"\nup,{sizes}\n',
        "name,{x}\nup,{sizes}\n",
        "name shape ({commas})\nup {sizes}\n",
        "Shapes are {x}\nname,shape\nup,{sizes}\n",
        "{x}\n{sizes}\n",
        "# {commas}\n{sizes}\n",
    ],
)
def test_the_order_of_a_shapes_sizes(form, order):
    sizes = "x".join(str(getattr(UP, size.lower())) for size in order)
    assert problems(form.format(x="x".join(order), commas=", ".join(order), sizes=sizes)) == [UP]


@pytest.mark.parametrize(
    "text",
    [
        "speed:\n      M     N     K  our kernel (ms)\n0  16.0  96.0  40.0             0.25\n",
        "      M   N   K\nup   16  96  40\n",
        "  M N K\n16 96 40\n",
        ",M,N,K\n0,16,96,40\n",
    ],
)
def test_an_index_is_not_taken_for_m(text):
    assert problems(text) == [UP]


@pytest.mark.parametrize(
    ("columns", "row", "fields"),
    [
        ("bias,outdtype", "False,torch.float32", {"out_dtype": "fp32"}),
        ("has_bias,act", "1,GELU", {"epilogue": "bias,gelu"}),
        ("op,bias", "linear+bias,yes", {"epilogue": "bias"}),
        ("alpha,beta", "1,1.0", {"epilogue": "acc + full0"}),
        ("alpha", '"0,5"', {"epilogue": "s0 * acc"}),
        ("alpha", '"0,125"', {"epilogue": "s0 * acc"}),
        ("alpha,beta,bias", "2,0.5,true", {"epilogue": "s0 * acc + s1 * full0 + row1"}),
        ("input_dtype,layer_type,scaleAB", "fp16,mlp,False", {"dtype": "fp16"}),
    ],
)
def test_columns_that_change_the_problem(columns, row, fields):
    assert problems(f"M,N,K,{columns}\n16,96,40,{row}\n") == [Problem(16, 96, 40, **fields)]


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ("T,N,40,40,96,f16_r,f16_r,f16_r", {"dtype": "fp16"}),
        (
            "N,N,96,41,96,bf16_r,bf16_r,f32_r",
            {"layout": "rrr", "out_dtype": "fp32", "alignment": (2, 16, 16)},
        ),
        ("false,true,98,16,96,bf16,bf16,bf16", {"layout": "crr", "alignment": (16, 4, 16)}),
    ],
)
def test_a_blas_table_is_column_major(row, fields):
    workload = read(f"m,n,k,transA,transB,lda,ldb,ldd,a_type,b_type,d_type\n96,16,40,{row}\n")
    assert list(workload.counts) == [Problem(16, 96, 40, **fields)]
    assert "column-major" in workload.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m,n,k,transposed\n16,96,40,yes\n", "line 2: transposed is 'yes', which may change the GEMM"),
        ("m,n,k,num_experts\n16,96,40,8\n", "num_experts is '8'"),
        ("m,n,k,q_dtype_w\n16,96,40,int4\n", "dtype 'int4' is not supported"),
        ("m,n,k,q_dtype_w\n16,96,40,bf16\n", "q_dtype_w is 'bf16', but must be the 8-bit dtype"),
        ("m,n,k,dtype,q_dtype_w\n16,96,40,bf16,int8\n", "name the column weights"),
        ("m,n,k,q_dtype_a\n16,96,40,int8\n", "q_dtype_a is 'int8'"),
        ('m,n,k,alpha\n16,96,40,"1,000"\n', "alpha must be a number"),
        ("m,n,k,lda\n16,96,40,40\n", "needs both transA and transB"),
        ("m,n,k,bias\n16,96,40,maybe\n", "bias must be true or false"),
        ("m,n,k,epilogue,bias\n16,96,40,gelu,1\n", "given twice"),
        ("m,n,k\n#REF!,96,40\n16,96,40\n", "line 2: m must be a whole number"),
        ("gemm-bench -m 96 -n 16 -k 40 --transA T --transB N\n", "no known format"),
    ],
)
def test_what_is_not_understood_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def scaled(b, a, fast=0, bias="None"):
    types = "a_Float8_e4m3fn_b_Float8_e4m3fn_c_BFloat16_as_Float_bs_Float"
    return f"{FP8},{SIZES}_{types}_ast_{b}_bst_{a}_dscale_0_fast_{fast}_bias_{bias}"


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        (scaled(0, 0), {"dtype": "e4m3"}),
        (
            scaled(1, 1, 1, "BFloat16"),
            {"dtype": "e4m3", "scaling": "row", "fast_accum": True, "epilogue": "bias"},
        ),
        (scaled(5, 4), {"dtype": "e4m3", "scaling": "block"}),
        (f"GemmAndBiasTunableOp_BFloat16_TN,{SIZES}_act_GELU", {"epilogue": "bias,gelu_tanh"}),
        (f"GemmAndBiasTunableOp_BFloat16_TN,{SIZES}_bias_None", {"epilogue": "acc + full0"}),
        (f"GemmTunableOp_BFloat16_TN,{SIZES},Default,1,BLAS_PARAMS: - {{ M: 256, N: 16, K: 128 }}", {}),
    ],
)
def test_tunableop_of_later_torches(row, fields):
    assert problems(f"{TUNED}{row},Default,0.01\n") == [UP, Problem(16, 256, 128, **fields)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (scaled(3, 3), "only tensor, row and"),
        (f"{FP8},{SIZES}_rw_0_bias_None_swz_2_2", "swizzled"),
        (f"GemmTunableOp_float_TN,{SIZES}_compute_bf16x9_r", "computed as bf16x9"),
        ("GemmTunableOp_BFloat16_TN,tn_256_*_128_ld_128_128_256", "wildcard"),
    ],
)
def test_tunableop_rows_that_no_kernel_takes_are_skipped_by_name(row, reason):
    workload = read(f"{TUNED}{row},Default,0.01\n")
    assert len(workload.counts) == 1 and reason in next(iter(workload.skipped))


@pytest.mark.parametrize(
    "fields",
    [
        {"weights": "int4", "group_size": -1, "zero_points": True, "norm": "rms", "norm_eps": 1e-6},
        {"op": "grouped_mm", "batch": 4, "top": 2},
        {"op": "grouped_mm", "batch": 4, "layout": "crr", "along_k": True},
    ],
)
def test_every_field_of_a_problem_is_a_column(fields):
    problem = Problem(16, 64, 128, **fields)
    cells = {name: getattr(problem, name) for name in KEYWORDS}
    workload = read(";".join(cells) + "\n" + ";".join(map(str, cells.values())))
    assert list(workload.counts) == [problem]
    assert not workload.notes


@pytest.mark.parametrize(("flags", "scaling"), [({}, "row"), ({"scaling": "tensor"}, "tensor")])
def test_aiters_column_quantizes_both_operands(flags, scaling):
    theirs = (
        "M,N,K,q_dtype_w,splitK\n16,96,128,torch.int8\t,0\n16,96,128,torch.float8_e4m3fn,0\n16,96,128,,0\n"
    )
    rows = [f"16,96,128,scaled_mm+{scaling},{dtype}\n" for dtype in ("int8", "e4m3")]
    assert problems(theirs, defaults=flags)[:2] == problems("m,n,k,op,dtype\n" + "".join(rows))
    assert problems(theirs)[2] == Problem(16, 96, 128)
