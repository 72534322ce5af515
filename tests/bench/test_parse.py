import pytest

from orchestrator.bench import parse
from orchestrator.errors import InputError

HEAD = """\
#  Rank  0 Group  0 Pid 11 on gpu01 device  0 [0000:11:00] AMD Instinct MI300X
#  Rank  1 Group  0 Pid 11 on gpu01 device  1 [0000:12:00] AMD Instinct MI300X
"""
TITLES = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
ROW = "  1024 256 float sum -1  20.5 0.05 0.06 0  21.5 0.07 0.08 0"
FOOT = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 0.05\n"
GOOD = f"{HEAD}{TITLES}\n{ROW}\n{FOOT}"


def read(text):
    output = parse.Output()
    for line in text.split("\n"):
        output.feed(line)
    return output.result()


@pytest.mark.parametrize(
    "name, rows, peak, at, collective, ranks, backend",
    [
        ("mpirun-tag-output-prefix", 32, 483.05, 16 << 30, "all_reduce", 8, "unknown"),
        ("nccl-2node-h200-ssh-warning", 32, 92.35, 8 << 30, "all_reduce", 16, "nccl"),
        ("old-alltoall-no-redop", 34, 224.31, 8 << 30, "alltoall", 8, "nccl"),
        ("old-error-column-na", 34, 235.26, 8 << 30, "all_reduce", 8, "nccl"),
        ("rccl-2node-no-gpu-name", 5, 358.37, 16 << 30, "all_reduce", 16, "rccl"),
    ],
)
def test_captured_output_is_read(samples, name, rows, peak, at, collective, ranks, backend):
    result = parse.read(str(samples.path("ccl-tests", f"{name}.txt")))
    best = max(result.rows, key=lambda row: row.busbw)
    assert (len(result.rows), best.busbw, best.bytes) == (rows, peak, at)
    assert (result.collective, result.ranks, result.backend) == (collective, ranks, backend)
    assert best.wrong == (None if name.startswith("old") else 0)


@pytest.mark.parametrize(
    "name, cause",
    [
        ("failed-mpirun-slots", "too few slots"),
        ("failed-nccl-info-nvml", "Failed to open libnvidia-ml.so.1"),
        ("rccl-hang-header-only", "before its first row"),
    ],
)
def test_captured_failures_give_their_cause(samples, name, cause):
    with pytest.raises(parse.NoResult, match=cause):
        parse.read(str(samples.path("ccl-tests", f"{name}.txt")))


@pytest.mark.parametrize(
    "titles, row, wrong",
    [
        (TITLES, ROW, 0),
        (TITLES, "1024 256 float sum -1 2.05e+01 0.05 0.06 N/A 21.5 0.07 0.08 N/A", None),
        (TITLES + " algo proto nchannels", ROW + " RING SIMPLE 16", 0),
        (TITLES + " timestamp", ROW + " 2026-01-02 03:04:05", 0),
        ("# size count type redop root time algbw busbw #wrong", "1024 256 float sum -1 20.5 0.05 0.06 0", 0),
        (
            "# size count type redop root" + " time algbw busbw #wrong i_min i_max i_p99 i_cv%" * 2,
            "1024 256 float sum -1" + " 20.5 0.05 0.06 0 19 22 21 3.5" * 2,
            0,
        ),
        ("# size count type" + " time algbw busbw error" * 2, "1024 256 float" + " 20.5 0.05 0.06 2e-07" * 2, 0),
        ("# size count type root" + " time algbw busbw error" * 2, "1024 256 float 0" + " 20.5 0.05 0.06 0e+00" * 2, 0),
        (TITLES, "1024 256 float sum -1gpu01:1:2 [0] NCCL INFO Connected all rings\n 20.5 0.05 0.06 0 1 1 1 0", 0),
    ],
)
def test_every_layout_gives_the_same_row(titles, row, wrong):
    assert read(f"{HEAD}{titles}\n{row}\n{FOOT}").rows == [parse.Row(1024, 20.5, 0.05, 0.06, wrong)]


@pytest.mark.parametrize(
    "prefix", ["[1,0]<stdout>:", "[job@1,0]<stdout>: ", " 0: ", "gpu01: ", "2026-01-02T03:04:05Z "]
)
def test_a_launchers_prefix_changes_nothing(prefix):
    assert read("".join(prefix + line for line in GOOD.splitlines(keepends=True))) == read(GOOD)


def test_output_cut_at_any_place_is_no_result():
    for length in range(GOOD.index(" OK") + 3):
        with pytest.raises(parse.NoResult):
            read(GOOD[:length])


@pytest.mark.parametrize(
    "text, cause",
    [
        (GOOD.replace("0.08 0", "0.08 7"), "7 values arrived wrong at 1 KiB"),
        (GOOD.replace("0 OK", "2 FAILED"), "2 results out of bounds"),
        (GOOD.replace(ROW, f"{ROW[:30]}\n{ROW}"), "line 4 is a row that does not fit"),
        (GOOD.replace(ROW, ROW.replace("0.06", "nan") + f"\n{ROW}"), "line 4"),
        (GOOD + "gpu01: Test NCCL failure common.cu:1 'remote error'", "Test NCCL failure"),
        (GOOD * 2, "2 runs"),
        (HEAD + TITLES, "before its first row"),
        ("There are not enough slots available in the system to satisfy the 4\nslots", "too few slots"),
        (f"{HEAD}gpu01:1:2 [0] a.cc:1 NCCL WARN No such device\ngpu01: Test NCCL failure a.cu:1 'x'", "No such device"),
        (GOOD.replace(HEAD, HEAD.splitlines(keepends=True)[0]) * 8, "8 separate one-rank tests.*without MPI"),
    ],
)
def test_a_bad_run_is_no_result(text, cause):
    with pytest.raises(parse.NoResult, match=cause):
        read(text)


def test_a_warning_in_a_run_that_ended_well_is_no_failure():
    assert read("gpu01:1:1 [0] init.cc:1 NCCL WARN a remark\n" + GOOD) == read(GOOD)


@pytest.mark.parametrize(
    "data", [GOOD.encode("utf-16"), GOOD.replace("\n", "\r\n").encode("utf-8-sig"), b"\xe9\n" + GOOD.encode()]
)
def test_a_log_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    assert parse.read(str(tmp_path / "log")) == read(GOOD)


@pytest.mark.parametrize(
    "path", ["/dev/zero", "/dev/null", "/", "/no/such/file", __file__.replace("test_parse.py", "conftest.py")]
)
def test_other_files_are_bad_input(path):
    with pytest.raises(InputError, match=path):
        parse.read(path)
