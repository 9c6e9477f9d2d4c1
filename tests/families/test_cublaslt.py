"""Which cuBLASLt is ours. Its kernels are tested in tests/gpu."""

import pytest
import torch
from command_line import python

ASK = "from autogemm.families import cublaslt; print(cublaslt.version())"


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no cuBLASLt")
def test_a_command_finds_the_copy_that_torch_loads_and_a_server_needs_no_tool():
    loaded = python("-c", f"import torch; {ASK}", PATH="").out
    assert loaded.startswith(torch.version.cuda.partition(".")[0] + ".")
    assert python("-c", ASK).out == loaded
    assert python("-c", ASK, PATH="").out == "None\n"
