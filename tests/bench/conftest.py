import subprocess
from pathlib import Path

import pytest

from tests.support import need


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """A folder with `mpi` and `alone`: the stand-in for all_reduce_perf, built with MPI and without."""
    folder, source = tmp_path_factory.mktemp("stand-ins"), Path(__file__).with_name("stand_in.c")
    subprocess.run([need("mpicc"), "-DWITH_MPI", source, "-o", folder / "mpi"], check=True)
    subprocess.run([need("cc"), source, "-o", folder / "alone"], check=True)
    return folder
