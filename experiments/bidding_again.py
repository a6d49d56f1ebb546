"""What bidding again adds to the paper's one bid, on the paper's market."""

from typing import Any

from cumulon.optimizer.markets.random_walk import EC2_2014
from experiments._support.common import experiment
from experiments.rsvd_saving import with_network
from tests.support.paper import advise, rsvd_chain, summary

MULTIPLIES = 15


@experiment
def main(quick: bool) -> dict[str, Any]:
    """RSVD-1 with 15 multiplies, at the preset's network speed and at a quarter of it. Then
    the paper's 11, as in the demo."""
    figures: dict[str, Any] = {"kind": "simulated"}
    for scale in (1,) if quick else (1, 0.25):
        machine = with_network(scale)
        once, again = (
            advise(rsvd_chain(MULTIPLIES), quick, machine=machine, one_bid=b) for b in (True, False)
        )
        # Not even nodes that were never lost, at the lowest price, could save more.
        ceiling = 1 - EC2_2014.start_price / machine.on_demand_price
        figures[f"{machine.network_bytes_per_second / 1e6:.0f} MB/s"] = {
            "one_bid": summary(once) | {"saving": round(once.saving, 3)},
            "again": summary(again) | {"saving": round(again.saving, 3)},
            "ratio": round(again.saving / once.saving, 2),
            "highest_possible_ratio": round(ceiling / once.saving, 2),
        }
    usual = advise(rsvd_chain(), quick, one_bid=False)
    return figures | {"11 multiplies": summary(usual) | {"saving": round(usual.saving, 3)}}


if __name__ == "__main__":
    main()
