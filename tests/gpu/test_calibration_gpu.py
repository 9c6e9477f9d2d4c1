from dataclasses import replace

import pytest

from autogemm import device
from autogemm.cache import cards
from autogemm.tuning import calibration, cost
from autogemm.tuning.machines import HERE, Deadline

pytestmark = pytest.mark.gpu


def test_a_known_card_under_another_name_is_measured_to_be_what_its_data_sheet_says(as_a_user):
    if cost.needs_measuring(gpu := device.gpus()[0]):
        pytest.skip("needs a card whose data sheet is known to be right")
    calibration.calibrate([unknown := replace(gpu, name="Unknown")], HERE, Deadline())
    print(sustained := cards.load(unknown), measured := cost.rates(unknown))
    assert sustained, "the timing failed, or other work disturbed it"
    assert (measured.tensor_flop, measured.bandwidth_gbs) == (gpu.facts.tensor_flop, gpu.bandwidth_gbs)
