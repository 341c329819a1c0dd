import re

import pytest

from alignrl import UserError, configure
from alignrl_policy_gradient.other_names import OURS


@pytest.mark.parametrize(("theirs", "ours"), [pair for names in OURS.values() for pair in names.items()])
def test_another_librarys_name_leads_to_an_option_that_exists(theirs, ours):
    with pytest.raises(UserError, match=re.escape(f"{theirs}, use {ours}.")):
        configure("cartpole-ppo", algorithm={theirs: 1})
    assert ours in configure("cartpole-ppo").sources
