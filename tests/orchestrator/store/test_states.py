"""The table of a trial's states."""

from typing import get_args

import pytest

from orchestrator.store.states import TRANSITIONS, Transition, next_state


@pytest.mark.parametrize("state", ["complete", "pruned"])
@pytest.mark.parametrize("transition", get_args(Transition))
def test_a_trial_with_a_result_never_changes_state(state, transition):
    with pytest.raises(RuntimeError, match=f"{state} cannot {transition}"):
        next_state(state, transition)


def test_a_failure_can_only_be_taken_back_for_another_device():
    assert [name for name, (sources, _) in TRANSITIONS.items() if "failed" in sources] == ["interrupt"]
