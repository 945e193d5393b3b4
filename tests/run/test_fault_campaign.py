import fault_campaign
import pytest

from pipeline.tracking import shared_sender


@pytest.mark.parametrize("scenario", ["augmentation", "loader workers", "streamed table"])
def test_kills_at_random_moments_change_nothing(project, scenario):
    with shared_sender():
        assert fault_campaign.campaign(kills=2, seed=len(scenario), names=[scenario]).total() == 2
