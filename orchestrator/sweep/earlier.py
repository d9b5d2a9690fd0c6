"""Reading the sweeps that `search.learn_from` names."""

from engine.errors import InputError
from orchestrator.search.lessons import Lessons
from orchestrator.spec.problems import suggestion
from orchestrator.spec.schema import Spec
from orchestrator.store.ledger import read_trials
from orchestrator.store.store import Store


def read_lessons(spec: Spec, store: Store) -> Lessons:
    lessons = Lessons()
    for name in dict.fromkeys(spec.search.learn_from):
        if name not in (others := [other for other in store.names() if other != spec.name]):
            hint = suggestion(name, others) if others else "it has no other sweep"
            raise InputError(f"search.learn_from: {name!r} is not an earlier sweep in {store.root}; {hint}")
        lessons.learn(read_trials(store, name), store.info(name).objectives)
    return lessons
