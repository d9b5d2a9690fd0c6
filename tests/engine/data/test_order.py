"""The order of examples."""

from engine.data.batches import Order


def test_each_seed_and_each_epoch_has_an_order_of_its_own():
    orders = {tuple(Order(30, 30, seed).batch(epoch)) for seed in range(3) for epoch in (1, 2, 3)}
    assert len(orders) == 9
