import gzip
import subprocess
import sys

import pytest
import shape_classes
from workload_files import counts, problems, read

from autogemm import Problem, workloads
from autogemm.cache import untuned
from autogemm.errors import InputError
from autogemm.problem.span import Span
from autogemm.workloads import cells, source

CLEAN = "m,n,k,dtype\n16,4096,1024,fp16\n512,768,3072,bf16\n"
EXPECTED = [Problem(16, 4096, 1024, dtype="fp16"), Problem(512, 768, 3072)]

SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " ,\u00a0"),
    "upper case": CLEAN.upper(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "big-endian utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "big-endian utf-16": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "excel's encoding": ("Größen\n" + CLEAN).encode("cp1252"),
    "coloured lines": "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in CLEAN.splitlines()),
    "coloured by grep": CLEAN.replace("4096", "\x1b[01;31m\x1b[K4096\x1b[m\x1b[K"),
    "gzip": gzip.compress(CLEAN.encode()),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Decode shapes,,,\n\n" + CLEAN,
    "title that names the columns": "Shapes (M, N, K)\n" + CLEAN,
    "comments": "# m n k of each layer\n" + CLEAN + "# 1,2,3\n",
    "header in a comment": "# " + CLEAN,
    "joined": CLEAN.replace("\n512", "\n\ufeffm,n,k,dtype\n512"),
    "units": CLEAN.replace("m,", "M (tokens),"),
    "floats": CLEAN.replace("4096", "4096.0").replace("1024", "1.024e+03"),
    "grouped digits": CLEAN.replace("4096", '"4,096"').replace("1024", "1 024"),
    "decimal comma": CLEAN.replace(",", ";").replace("4096", "4096,0").replace("1024", "1.024"),
    "torch's dtypes": CLEAN.replace("fp16", "torch.float16").replace("bf16", "bfloat16"),
    "another order": "dtype,k,name,n,m\nfp16,1024,a,4096,16\nbf16,3072,b,768,512\n",
    "shape column": "shape,dtype\n16×4096×1024,fp16\n512 x 768 x 3072\n",
    "markdown": "```\n|m|n|k|dtype|\n|--|--:|--|--|\n| 16 | 4096 | 1024 | fp16 |\n|512|768|3072||\n```\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(form):
    workload = read(SAVED_AS[form])
    assert list(workload.counts) == EXPECTED
    assert not workload.skipped


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["µs\n8x8x8", "\u00a016×4096×1024\n", "m,n,k,op\n1,2,3,–\n", "“é”,,,,\n"])
def test_a_few_foreign_characters_keep_their_meaning(tmp_path, text, codec):
    (tmp_path / "shapes").write_text(text, codec)
    assert source.load(tmp_path / "shapes") == text


def test_a_list_of_shapes_takes_the_flags_and_counts_repeats():
    text = 'Sizes (M, N, K)\n16x4096x1024  # qkv\n\n"16 × 4,096 × 1024",\n8X8X8\n'
    flags = {"dtype": "half", "epilogue": "bias", "layout": None}
    assert counts(text, defaults=flags) == {
        Problem(16, 4096, 1024, dtype="fp16", epilogue="bias"): 2,
        Problem(8, 8, 8, dtype="fp16", epilogue="bias"): 1,
    }


@pytest.mark.parametrize(
    ("cells", "fields"),
    [
        ("linear+bias+gelu,,", {"epilogue": "bias,gelu"}),
        ("gated_linear,fp16,", {"op": "gated_linear", "dtype": "fp16"}),
        ("scaled_mm+row+bias,,", {"dtype": "e4m3", "scaling": "row", "epilogue": "bias"}),
        ("grouped_mm,,8", {"op": "grouped_mm", "batch": 8}),
        ("bmm,tf32,4", {"dtype": "tf32", "batch": 4}),
    ],
)
def test_op_holds_the_epilogue_and_scaling(cells, fields):
    assert problems(f"m,n,k,op,dtype,B\n64,128,256,{cells}") == [Problem(64, 128, 256, **fields)]


def test_flags_fill_in_only_what_a_row_leaves_open():
    text = "m,n,k,op,dtype\n8,16,32,matmul,bf16\n8,16,32,linear,\n8,16,32,scaled_mm,\n"
    assert problems(text, defaults={"dtype": "fp16", "layout": "rrr", "scaling": "row"}) == [
        Problem(8, 16, 32, layout="rrr"),
        Problem(8, 16, 32, dtype="fp16"),
        Problem(8, 16, 32, dtype="e4m3", scaling="row"),
    ]


def test_a_table_of_weights_takes_m_from_the_tokens():
    assert counts("n,k,count\n64,32,3\n", tokens=(1, 16)) == {Problem(1, 64, 32): 3, Problem(16, 64, 32): 3}


def test_rows_that_cannot_be_served_are_counted_and_named():
    rows = [
        "a,8,8,8,bf16",
        "b,8,8,8,float64",
        "c,9,9,9,float64",
        "d,0,8,8",
        "Total,25,33,33",
        "f,8,8,8,int32",
    ]
    workload = read("\n".join(["name,m,n,k,dtype", *rows]))
    assert list(workload.counts) == [Problem(8, 8, 8)]
    assert list(workload.skipped.items())[:3] == [
        ("dtype 'float64' is not supported (lines 3, 4)", 2),
        ("a matrix is empty (line 5)", 1),
        ("the row sums up others (line 6)", 1),
    ]
    assert sum(workload.skipped.values()) == 5
    assert workload.notes == ["columns that are only labels: name"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1,2,three", "line 4: k must be a whole number"),
        (CLEAN + "1,-2,3", "line 4: n must be a whole number"),
        (CLEAN + "1.5,2,3", "line 4: m must be a whole number"),
        (CLEAN + "1,2", "line 4: k is missing"),
        (CLEAN + "1,2,3,bf17", "line 4: dtype must be one of"),
        (CLEAN + "1,2,99999999999", "line 4: k must be a whole number from 1 to"),
        (CLEAN + "16.000,2,3", "line 4: m is 16.000, which may be 16 or 16000"),
        (CLEAN + "1,1.28E+05,3", "line 4: n is 1.28E\\+05, which a spreadsheet may have rounded"),
        (CLEAN + "1,4,096,3,fp16", "line 4: has 5 cells under 4 columns"),
        ('m,n,k,name\n1,2,3,"a\n4,5,6,b', "line 2: a quote is not closed"),
        ('m,n,k,name\n1,2,3,"a\nb"\n4,5,x,c', "line 4: k must be"),
        ("m,n,k,op\n1,2,3,linear+gleu", "line 2: unknown epilogue step 'gleu'"),
        ("m,n,k,M\n1,2,3,4", "line 1: two columns are named m"),
        ("n,k\n1,2", "no column m; give the values of M"),
        ("16x16\n8x8x8", "line 1: '16x16' is not a shape"),
        ("\n1,2,3\n", "line 2: '1,2,3' begins no known format; give a table with the header m,n,k"),
        ("m,n,k,dtype\n1,2,3,fp64", "holds no GEMM to tune; 1 skipped: dtype 'fp64'"),
        (" \n", "is empty"),
        (f"矩阵\n{CLEAN}".encode("utf-16-be"), "is not text in .* save it as CSV in UTF-8"),
        (b"PK\x03\x04\x00\x00", "is not text"),
        # The content is the test's id, which must be the same in every process: no time in gzip's header.
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged or unfinished gzip"),
    ],
)
def test_an_error_names_the_file_line_and_cause(content, message):
    with pytest.raises(InputError, match=f"shapes[,:] .*{message}"):
        read(content)


def test_a_bad_flag_is_not_blamed_on_the_file():
    with pytest.raises(InputError, match=r"^unknown epilogue step"):
        read(CLEAN, defaults={"epilogue": "gleu"})


def test_a_missing_file_and_a_folder_are_errors(tmp_path):
    for path, message in ((tmp_path / "absent", "cannot be read"), (tmp_path, "holds no config.json")):
        with pytest.raises(InputError, match=message):
            workloads.read(path)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="limit of 1,000,000 lines"):
        read("m,n,k\n" + "1,1,1\n" * cells.MAX_LINES)
    with pytest.raises(InputError, match="line 2: is over the limit"):
        read("m,n,k\n" + "1" * (cells.MAX_LINE_LENGTH + 1))
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(source.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 1024 MiB"):
        workloads.read(tmp_path / "sparse")
    with pytest.raises(InputError, match="expands past the limit of 128 MiB"):
        read(gzip.compress(b" " * (1 << 20)) * 1000)


def test_a_benchmarks_rows_keep_their_order_repeats_and_classes(tmp_path):
    file = tmp_path / "suite.csv"
    file.write_text("Class,m,n,k\ndecode,1,8,8\nmid,1,8,8\n")
    assert shape_classes.read(file) == [
        ("decode", Problem(1, 8, 8)),
        ("mid", Problem(1, 8, 8)),
    ]
    file.write_text("m,n,k\n1,8,8\n0,8,8\n")
    with pytest.raises(InputError, match="a matrix is empty"):
        shape_classes.read(file)


def test_reading_imports_no_torch():
    code = "import sys, autogemm.workloads; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_epilogue_flag_reaches_grouped_rows():
    found = problems("m,n,k,op,batch\n64,32,16,grouped_mm,8", defaults={"epilogue": "bias"})
    assert found == [Problem(64, 32, 16, op="grouped_mm", batch=8, epilogue="bias")]


def test_what_the_record_mode_notes_reads_back_whole(empty_cache):
    groups = {"op": "grouped_mm", "batch": 4}
    problems = [
        Problem(8, 64, 128, weights="int4", group_size=-1, zero_points=True, norm="rms", norm_eps=1e-5),
        Problem(8, 64, 128, **groups, top=2, epilogue="silu(acc) * up", batch_invariant=True),
        Problem(8, 64, 4096, batch_invariant=True, k_pieces=4),
        Problem(8, 64, 128, **groups, along_k=True, layout="crr"),
        Problem(8, 64, 128, **groups, dtype="e4m3", scaling="block"),
    ]
    untuned.add(map(Span.exactly, problems))
    assert list(workloads.read(untuned.path()).counts.elements()) == problems
