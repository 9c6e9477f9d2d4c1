import json

import pytest
from command_line import run

pytestmark = pytest.mark.gpu


def test_env_runs_a_kernel_from_each_compiler():
    ran = run("env", "--json")
    assert ran.status == 0, ran.out
    details = {check["name"]: check["detail"] for check in json.loads(ran.out)["checks"]}
    assert "ran on" in details["nvcc kernel"] and "ran on" in details["triton kernel"]
