import hashlib
import json
import platform
import subprocess
import zipfile

import pytest
from command_line import GPU, contents, failed_trial, made_up_result, made_up_trial, run

from autogemm import Problem, cache, device
from autogemm.cache import binaries, store
from autogemm.cache.bundle import archive
from autogemm.cache.lookup import lookup
from autogemm.device import driver
from autogemm.problem.span import Span

WON, BY_TRITON, LOST = (Problem(m, 64, 64) for m in (16, 128, 1024))
AWKWARD_NAME = 'a"*/\n??/\\µ'


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Exported from one cache; the test then runs on another, which is empty."""
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "source"))
    trials = made_up_trial(AWKWARD_NAME, 8.0), made_up_trial("second", 9.0), failed_trial("x", "hang", "spun")
    made_up_result(WON, 10.0, *trials)
    made_up_result(BY_TRITON, 10.0, made_up_trial("tile", 8.0, "triton"))
    made_up_result(LOST, 10.0, made_up_trial("slow", 12.0))
    assert "3 results and 2 kernels" in run("export", tmp_path / "tuned.zip").out
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "tuned.zip"


def files_of(bundle):
    with zipfile.ZipFile(bundle) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def rewrite(bundle, change, update_manifest=True):
    files = files_of(bundle)
    manifest = json.loads(files.pop("manifest.json"))
    change(files, manifest)
    if update_manifest:
        manifest["files"] = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with zipfile.ZipFile(bundle, "w", zipfile.ZIP_DEFLATED) as opened:
        for name, content in {"manifest.json": json.dumps(manifest), **files}.items():
            opened.writestr(name, content)


def named(files, ending):
    return next(name for name in files if name.endswith(ending))


def replacing(old, new):
    def change(files, _):
        name = next(name for name in files if name.endswith(".json") and old in files[name])
        files[name] = files[name].replace(old, new)

    return change


def test_only_winners_travel_and_arrive_as_they_were(bundle, tmp_path, monkeypatch):
    code = {content for name, content in files_of(bundle).items() if name.endswith((".so", ".cubin"))}
    assert code == {f"code of {AWKWARD_NAME}".encode(), b"code of tile"}
    assert "3 results added" in run("import", bundle).out
    arrived = contents(tmp_path / "cache")
    assert len(arrived) == 7 and arrived.items() <= contents(tmp_path / "source").items()
    assert binaries.load(store.load(GPU.model, BY_TRITON).winner.binary).launch["tile"] == [64, 64]

    assert "0 results added, 3 already there" in run("import", bundle).out
    assert run("export", tmp_path / "again.zip").status == 0
    assert (tmp_path / "again.zip").read_bytes() == bundle.read_bytes()


def test_an_unpacked_bundle_is_a_cache(bundle, tmp_path):
    zipfile.ZipFile(bundle).extractall(tmp_path / "cache")
    assert binaries.load(lookup(GPU.model, WON.with_m(12)).result.winner.binary).path.is_file()


def test_local_results_are_never_lost(bundle):
    local, other = made_up_result(WON, 5.0, made_up_trial("mine", 4.0)), made_up_result(WON.with_m(1), 3.0)
    merged = run("import", bundle)
    assert "2 results added, 1 not taken" in merged.out and "--replace" in merged.err
    assert store.load(GPU.model, WON) == local

    assert "1 replaced" in run("import", bundle, "--replace").out
    replaced = store.load(GPU.model, WON)
    assert (replaced.time_us, replaced.earlier) == (8.0, (local,))
    assert store.load(GPU.model, WON.with_m(1)) == other


def test_the_verdicts_of_compiles_travel(bundle):
    race = f"races/{GPU.model}/{'0' * 32}.json"
    run("import", bundle)
    cache.write_entry(cache.root() / race, {"times": {"ours": 1.0}})
    run("export", bundle)
    run("cache", "clear")
    assert contents(cache.root()) == {}
    cache.write_entry(cache.root() / race, {"times": {"ours": 2.0}})
    for flags, expected in (((), 2.0), (["--replace"], 1.0)):
        assert run("import", bundle, *flags).status == 0
        assert cache.read_entry(cache.root() / race) == {"times": {"ours": expected}}


def test_an_import_mends_a_damaged_binary(bundle):
    run("import", bundle)
    key = store.load(GPU.model, WON).winner.binary
    binaries.load(key).path.write_bytes(b"cut")
    assert run("import", bundle).status == 0
    assert binaries.load(key)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda files, _: files.update({"../outside.json": b"{}"}), "'../outside.json' does not belong"),
        (lambda files, _: files.update({"results/../1.json": b"{}"}), "does not belong"),
        (lambda files, _: files.update({named(files, ".so"): b"other"}), "not named by its checksum"),
        (lambda files, _: files.pop(named(files, ".cubin")), "is missing"),
        (lambda files, _: files.update({named(files, "/m16.k64.batch1.json"): b"[1,"}), "is not autogemm's"),
        (lambda _, manifest: manifest.update(format=3), "from a later autogemm"),
        (lambda _, manifest: manifest.update(machine="riscv64"), "its libraries are for 'riscv64'"),
        (lambda _, manifest: manifest.pop("machine"), "malformed"),
        (replacing(b'"format":2', b'"format":3'), "from a later autogemm"),
        (replacing(b'"symbol":"', b'"symbol":"a; '), "bad symbol"),
        (replacing(b'"binary":"', b'"binary":"../'), "].binary`"),
        (replacing(b'"time_us":10.0', b'"time_us":NaN'), "is not autogemm's"),
        (replacing(b'"time_us":10.0', b'"time_us":-1'), "time_us`"),
        (replacing(b'"splits":2', b'"splits":-2'), "knobs"),
        (replacing(b'"time_us":10.0', b'"time_us":null'), "is not valid"),
        (replacing(b'"dtype":"bf16"', b'"dtype":"fp4"'), "dtype must be"),
        (replacing(b'"finalists":', b'"winners":'), "malformed"),
    ],
)
def test_a_malformed_bundle_changes_nothing(bundle, change, cause, tmp_path):
    rewrite(bundle, change)
    assert run("import", bundle).refused(2, cause)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "tuned.zip"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (replacing(b'"splits":2', b'"splits":3'), "does not match its checksum"),
        (lambda files, _: files.pop(named(files, "/m16.k64.batch1.json")), "is missing from it"),
    ],
)
def test_the_manifest_vouches_for_every_file(bundle, change, cause):
    rewrite(bundle, change, update_manifest=False)
    assert run("import", bundle).refused(2, cause)


def test_a_flipped_bit_is_refused_or_harmless(bundle):
    whole, original = bundle.read_bytes(), archive.unpack(bundle)
    for position in range(0, len(whole), 7):
        bundle.write_bytes(whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :])
        try:
            assert archive.unpack(bundle) == original
        except archive.InputError as error:
            assert str(error).startswith("cannot import")


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES", "MAX_FILE_BYTES", "MAX_JSON_BYTES"])
def test_sizes_are_limited(bundle, limit, monkeypatch):
    monkeypatch.setattr(archive, limit, 5)
    assert run("import", bundle).refused(2, "limit")


def test_what_is_no_bundle_is_named(bundle, tmp_path):
    bundle.write_bytes(bundle.read_bytes()[:-100])
    zipfile.ZipFile(tmp_path / "other.zip", "w").close()
    assert run("import", bundle).refused(2, "only the start of one")
    assert run("import", tmp_path / "other.zip").refused(2, "has no manifest.json")
    assert run("import", tmp_path).refused(2, "not a file")
    assert run("import", tmp_path / "absent.zip").refused(2, "No such file")


def test_an_unreadable_local_entry_stops_the_import_at_its_start(bundle, tmp_path):
    made_up_result(WON, 5.0)
    store.path(GPU.model, Span.exactly(WON)).write_text('{"format": 99}')
    before = contents(tmp_path / "cache")
    assert run("import", bundle).refused(1, "a later autogemm")
    assert contents(tmp_path / "cache") == before


def test_a_bundle_for_another_gpu_is_pointed_out(bundle, monkeypatch):
    monkeypatch.setattr(device, "gpus", lambda: (device.REFERENCE["sm_80"],))
    assert "None of it will serve here" in run("import", bundle).err


def test_what_a_bundle_needs_is_stated_and_checked(empty_cache, tmp_path, monkeypatch):
    code = "\0GLIBC_2.9\0GLIBC_2.34\0GLIBCXX_3.4.9\0Cuda compilation tools, release 13.0, V13.0.88"
    made_up_result(WON, 10.0, made_up_trial("a", 8.0, library=code))
    stated = run("export", tmp_path / "tuned.zip").out
    assert "CUDA 13 (580 or later), glibc 2.34 or later, a libstdc++ with GLIBCXX_3.4.9" in stated

    def warnings(cuda, glibc):
        monkeypatch.setattr(driver, "cuda_version", lambda: cuda)
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
        ran = run("import", tmp_path / "tuned.zip")
        assert ran.status == 0
        return ran.err

    monkeypatch.setattr(device, "gpus", lambda: ())
    assert warnings((13, 0), "2.34") == warnings(None, "2.39") == ""
    assert "(580 or later), and this machine has one for CUDA 12.8" in warnings((12, 8), "2.34")
    assert "glibc 2.34 or later, and this machine has 2.28" in warnings((13, 0), "2.28")

    made_up_result(WON, 10.0, made_up_trial("b", 8.0, library="\0GLIBCXX_3.4.999"))
    assert "CUDA 12 (525 or later)" in run("export", tmp_path / "tuned.zip").out
    assert "GLIBCXX_3.4.999, and this machine has 3.4." in warnings((13, 0), "2.34")


def test_export_names_what_it_cannot_do(empty_cache, tmp_path):
    assert run("export", tmp_path / "none.zip").refused(1, "no measured result")
    made_up_result(LOST, 10.0)
    assert run("export", tmp_path / "absent/tuned.zip").refused(2, "cannot write")
    assert run("export", tmp_path).refused(2, "Is a directory")
    binaries.load(made_up_result(WON, 10.0, made_up_trial("a", 8.0)).winner.binary).path.unlink()
    exported = run("export", tmp_path / "tuned.zip")
    assert "1 result and 0 kernels" in exported.out and "Left out 16x64x64" in exported.err


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_lists_the_libraries_and_keeps_names_as_text(bundle, tmp_path, language, standard):
    zipfile.ZipFile(bundle).extractall(tmp_path)
    program = """
        #include <stdio.h>
        #include "autogemm_kernels.h"
        int main(void) {
          const autogemm_kernel* k = autogemm_kernels;
          printf("%d|%d %d %d|", AUTOGEMM_KERNEL_COUNT, k->m, k->n, k->splits);
          return !printf("%s|%s", k->name, k->library);
        }
    """
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror", "-Iinclude", "-x", language]
    subprocess.run(["gcc", *flags, "-"], input=program, text=True, cwd=tmp_path, check=True)
    count, sizes, name, library = subprocess.check_output([tmp_path / "a.out"]).decode().split("|")
    assert (count, sizes, name) == ("1", "16 64 2", f"hopper {AWKWARD_NAME}")
    assert (tmp_path / library).is_file()
