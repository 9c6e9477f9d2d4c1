import pytest


class Runner:
    """What multiplies in a test: torch, Triton's interpreter, or a GPU."""

    def __init__(self, name, launches):
        self.name, self._launches = name, launches
        self.where = "cuda" if name == "gpu" else "cpu"

    def launched(self, count):
        """Whether this many kernels of ours have run since it was last asked, where there are any."""
        seen = len(self._launches)
        self._launches.clear()
        return seen == count * (self.name != "torch")


@pytest.fixture(params=["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def runner(request, launches):
    if request.param != "torch":
        request.getfixturevalue("torch_never_wins" if request.param == "gpu" else "interpreted")
    return Runner(request.param, launches)
