import fault_campaign
import pytest

from pipeline.tracking.link import shared


@pytest.mark.parametrize("scenario", ["augmentation", "loader workers", "streamed table"])
def test_kills_at_random_moments_change_nothing(project, scenario):
    with shared():
        assert fault_campaign.campaign(kills=2, seed=len(scenario), names=[scenario]).total() == 2
