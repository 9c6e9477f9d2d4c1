import csv
import gzip
import io
import json
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from workload_files import EXPERTS, LLAMA, counts, event, read

from autogemm import Problem
from autogemm.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)

sizes = st.integers(2, 300_000).filter(lambda size: size % 1000)  # 4,000 can be ambiguous
dense_problems = st.builds(
    Problem,
    sizes,
    sizes,
    sizes,
    dtype=st.sampled_from(["bf16", "fp16", "fp32"]),
    layout=st.sampled_from(["rcr", "rrr", "crr", "ccr"]),
)
junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)

TEXTS = [
    "name,op,m,n,k,dtype,count\nup,linear+bias,16,64,32,fp16,2\ndown,scaled_mm+row,8,32,64,e4m3,1\n",
    "m,n,k,weights,group_size,zero_points\n16,64,128,int4,-1,yes\n",
    "16x64x32\n8x8x8\n",
    "Validator,A,1\nGemmStridedBatchedTunableOp_float_NN,nn_64_32_128_B_12_ld_64_128_64,Default,0.1\n",
    "OperationKind,m,n,k,A,B,C,D,beta\ngemm,8,8,8,f16:row,f16:column,f16:row,f16:row,1\n",
]
GROUP = {"targets": ["re:.*proj"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 64}}
QUANTIZATIONS = [
    {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    {
        "quant_method": "gptq",
        "bits": 4,
        "dynamic": {"+:.*mlp": {"bits": 8}},
        "modules_in_block_to_quantize": [["mlp"]],
    },
    {"quant_method": "compressed-tensors", "config_groups": {"0": GROUP}, "ignore": ["lm_head"]},
    {
        "quant_method": "torchao",
        "quant_type": {"default": {"_type": "Int4WeightOnlyConfig", "_data": {"group_size": 64}}},
    },
]
DOCUMENTS = [
    EXPERTS | {"num_hidden_layers": 2, "head_dim": 128, "decoder_sparse_step": 2},
    *(LLAMA | {"num_hidden_layers": 1, "quantization_config": settings} for settings in QUANTIZATIONS),
    {"traceEvents": [event("addmm", [[8], [4, 16], [16, 8]], [[1], [16, 1], [1, 16]])]},
    [{"m": 8, "n": 8, "k": 8, "layout": "tnt", "beta": 1} | {f"dtype_{x}": "f16" for x in "abd"}],
]


def reads_or_is_refused_in_one_line(content):
    try:
        assert read(content, tokens=[16]).counts
    except InputError as error:
        assert "shapes" in str(error)
        assert "\n" not in str(error)


@seeded
@given(
    st.lists(dense_problems, min_size=1, max_size=4),
    st.permutations(["m", "n", "k", "dtype", "layout"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["{}", "{}.0", "{:,}", " {} "]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_a_table_reads_back_however_it_is_saved(
    listed, columns, delimiter, number, end, quoting, codec, pack
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting)
    writer.writerow(map(str.title, columns))
    for problem in listed:
        values = (getattr(problem, column) for column in columns)
        writer.writerow(number.format(value) if isinstance(value, int) else value for value in values)
    assert counts(pack(text.getvalue().encode(codec))) == Counter(listed)


@seeded
@given(dense_problems)
def test_every_format_agrees_on_a_dense_problem(problem):
    m, n, k, (a, b, _) = problem.m, problem.n, problem.k, problem.layout
    name = {"bf16": "BFloat16", "fp16": "Half", "fp32": "float"}[problem.dtype]
    blas = (b + a).replace("r", "n").replace("c", "t")
    strides = [[k, 1] if a == "r" else [1, m], [n, 1] if b == "r" else [1, k]]
    listed = {"m": m, "n": n, "k": k, "layout": problem.layout.replace("c", "n").replace("r", "t")}
    for content in (
        f"GemmTunableOp_{name}_{blas.upper()},{blas}_{n}_{m}_{k}_ld_{max(strides[1])}_{max(strides[0])}_{n}",
        {"traceEvents": [event("mm", [[m, k], [k, n]], strides, f"c10::{name}")]},
        [listed | {f"dtype_{x}": problem.dtype for x in "abd"}],
    ):
        assert counts(content) == {problem: 1}


@settings(seeded, max_examples=200)
@given(st.sampled_from([*TEXTS, *map(json.dumps, DOCUMENTS)]), st.data())
def test_damaged_text_never_crashes(text, data):
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(st.binary(max_size=3) | st.text('0-.,;"\n x_:[{e', max_size=4).map(str.encode))
    rest = text[start + data.draw(st.integers(0, 12)) :]
    reads_or_is_refused_in_one_line(text[:start].encode() + patch + rest.encode())


@settings(seeded, max_examples=200)
@given(st.sampled_from(DOCUMENTS), junk, st.randoms(use_true_random=False))
def test_a_wrong_value_anywhere_in_json_never_crashes(document, value, random):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    copy = json.loads(json.dumps(document))
    parent, key = random.choice(list(places(copy)))
    parent[key] = value
    reads_or_is_refused_in_one_line(copy)
